// Copies each slot's row of x to its sorted place, where TMA can read it. A warp takes a slot. One that names
// no expert gets zeros, there and in the output.
#pragma once

#include "cuda/gemm/grouped/plan.h"
#include "cuda/primitives/chunk.cuh"

namespace quantops::cuda::gemm::grouped {

__global__ void __launch_bounds__(kGatherWarps* kWarpSize)
    gather_kernel(NextKernel next, const __grid_constant__ Gemm gemm, Divider32 by_slots_per_row,
                  SortedSlots sorted, Vector<4>* gathered) {
  constexpr int kLoadsAtOnce = 4;
  const uint32_t position = blockIdx.x * kGatherWarps + threadIdx.y,
                 vectors = static_cast<uint32_t>(gemm.k / 8);
  wait_for_earlier_kernels(next);
  if (position >= gemm.m) return;
  const uint32_t slot = sorted.slots[position];
  const bool is_live = position < sorted.totals->live_slots;
  const auto* source = reinterpret_cast<const Vector<4>*>(gemm.x.at<BF16>(by_slots_per_row.divide(slot), 0));
  Vector<4>* target = gathered + size_t{position} * vectors;
  for (uint32_t first = threadIdx.x; first < vectors; first += kLoadsAtOnce * kWarpSize) {
    Vector<4> values[kLoadsAtOnce] = {};
    unrolled<kLoadsAtOnce>([&](int i) {
      if (is_live && first + i * kWarpSize < vectors) values[i] = source[first + i * kWarpSize];
    });
    unrolled<kLoadsAtOnce>([&](int i) {
      if (first + i * kWarpSize < vectors) target[first + i * kWarpSize] = values[i];
    });
  }
  if (is_live) return;
  for (uint32_t n = threadIdx.x; n < gemm.n; n += kWarpSize)
    global_at<uint16_t>(gemm.epilogue.output.at<BF16>(slot, n)) = 0;
}

}  // namespace quantops::cuda::gemm::grouped
