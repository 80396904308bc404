// What a plan decides about any kernel's launch. Plain C++.
#pragma once

#include <cstdint>
#include <string>

namespace quantops::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kMostThreads = 1024;

struct LaunchShape {
  int64_t blocks;
  int threads_x, threads_y = 1;
  int shared_bytes = 0;  // beyond what the kernel declares
  bool next_starts_early = false;
  // Whether, in a CUDA graph, it gains by starting as soon as the kernel before it has.
  bool gains_by_early_edge = true;

  // How a plan's line ends.
  std::string describe() const {
    return " in " + std::to_string(blocks) + " blocks of " + std::to_string(threads_x * threads_y) +
           (shared_bytes != 0 ? ", with " + std::to_string(shared_bytes) + " shared bytes" : "") +
           (next_starts_early ? "; next starts early" : "");
  }
};

// Every kernel's first parameter. With programmatic dependent launch (PDL), the next kernel can start before
// this one has written its results. Otherwise it starts when this one's blocks have exited.
struct NextKernel {
  uint32_t starts_early;
};

}  // namespace quantops::cuda
