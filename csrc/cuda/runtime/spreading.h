// Blocks that start early go wherever there is room, so they pile up on the few multiprocessors that are idle
// then. Asking for shared memory that they do not need leaves no room beyond each multiprocessor's even
// share.
#pragma once

#include "cuda/runtime/launch_shape.h"
#include "quantops/bits.h"
#include "quantops/gpu_facts.h"

namespace quantops::cuda {

// Static and dynamic together, for one block.
inline int shared_bytes_to_spread(int64_t blocks, GpuFacts gpu) {
  constexpr int kReservedBytes = 1024;  // by the driver, for each block
  constexpr int kJustOver = 256;
  const int64_t share = ceil_div(blocks, gpu.multiprocessors);
  return static_cast<int>((gpu.shared_bytes + kReservedBytes) / (share + 1)) - kReservedBytes + kJustOver;
}

}  // namespace quantops::cuda
