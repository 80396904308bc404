// Adds the partial sums of the split tiles in a fixed order, and finishes them. A CTA takes one fragment of
// each consumer thread. As a kernel of its own it needs no flags, so GEMMs on two streams cannot wait for
// each other.
#pragma once

#include "cuda/gemm/sm90/fragments.cuh"
#include "cuda/gemm/sm90/scheduler.h"

namespace quantops::cuda::gemm::sm90 {

template <class T>
__global__ void __launch_bounds__(kConsumerThreads)
    reduction_kernel(NextKernel next, const __grid_constant__ Schedule schedule,
                     const __grid_constant__ Epilogue<T> epilogue, const float4* partials) {
  constexpr uint32_t kLoadsAtOnce = 8;
  const uint32_t fragments = schedule.tile_m / 8, split_tile = blockIdx.x / fragments,
                 fragment = blockIdx.x % fragments;
  const Work work = whole_tile(schedule, schedule.whole_tiles + split_tile);
  const uint32_t first_m = work.first_m + fragment * 8;
  const uint32_t first_cta = schedule.cta_of(split_tile * schedule.k_tiles);
  const uint32_t last_cta = schedule.cta_of((split_tile + 1) * schedule.k_tiles - 1);
  wait_for_earlier_kernels(next);
  if (first_m >= work.end_m) return;

  const FragmentWriter<T> writer(epilogue, 0, work.n_tile * kTileN, schedule.n);
  float sums[4] = {};
#pragma unroll 1
  for (uint32_t cta = first_cta; cta <= last_cta; cta += kLoadsAtOnce) {
    float4 terms[kLoadsAtOnce] = {};
    unrolled<kLoadsAtOnce>([&](int i) {
      if (cta + i <= last_cta)
        terms[i] =
            *partial_fragment(partials, schedule.tile_m, Schedule::partial_of(cta + i, split_tile), fragment);
    });
    for (const float4& term : terms)
      sums[0] += term.x, sums[1] += term.y, sums[2] += term.z, sums[3] += term.w;
  }
  writer.store(epilogue, sums, first_m, work.end_m, schedule.n);
}

}  // namespace quantops::cuda::gemm::sm90
