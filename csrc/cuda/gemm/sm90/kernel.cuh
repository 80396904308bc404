// The persistent, warp-specialised GEMM. The weights are wgmma's A operand, dequantized in registers, and x
// is its B operand in shared memory.
#pragma once

#include "cuda/gemm/sm90/mainloop.cuh"
#include "cuda/gemm/sm90/scale_loader.cuh"
#include "cuda/gemm/sm90/tma_loader.cuh"

namespace quantops::cuda::gemm::sm90 {

template <int TileM, class Weights, class Ring>
__device__ __forceinline__ void consume(const Schedule& schedule,
                                        const Epilogue<typename Weights::Value>& epilogue, float4* partials,
                                        Ring pipeline) {
  using Loop = Mainloop<TileM, Weights>;
  for (TileScheduler scheduler(schedule, blockIdx.x); scheduler.has_work();) {
    const Work work = scheduler.take();
    const FragmentWriter writer(epilogue, work.expert, work.n_tile * kTileN, schedule.n);
    // The tensor cores would be idle while the epilogue waited for these.
    if (schedule.is_grouped() && work.first_m + threadIdx.x < work.end_m)
      ptx::prefetch_l1(schedule.sorted.slots + work.first_m + threadIdx.x);
    typename Loop::Accumulators accumulators = {};
    Loop::run(accumulators, pipeline, work.end_k_tile - work.first_k_tile);

    if (work.partial == Work::kWhole) {
      writer.store(epilogue, accumulators, work.first_m, work.end_m, schedule.n, schedule.sorted.slots);
      continue;
    }
    unrolled<TileM / 8>([&](int i) {
      const float* sums = accumulators + 4 * i;
      if (work.first_m + 8 * i < work.end_m)
        *partial_fragment(partials, TileM, work.partial, i) = {sums[0], sums[1], sums[2], sums[3]};
    });
  }
}

template <int TileM, class Weights>
__global__ void __maxnreg__(uses_setmaxnreg(TileM) ? 168 : 144)
    wgmma_kernel(NextKernel next, const __grid_constant__ TensorMaps maps,
                 const __grid_constant__ Schedule schedule, const __grid_constant__ ScaleSource scales,
                 const __grid_constant__ Epilogue<typename Weights::Value> epilogue, float4* partials) {
  constexpr StageLayout kLayout = {TileM, Weights::Element::kBits};
  static_assert(kLayout.bytes() % 1024 == 0, "the swizzle repeats every 1024 bytes");
  extern __shared__ __align__(1024) char ring[];
  const Pipeline<kLayout.bytes()> pipeline(ring, schedule.stages);
  if (threadIdx.x == 0) pipeline.initialize();
  if (threadIdx.x == kConsumerThreads && !schedule.is_grouped())
    prefetch_first_codes<kLayout>(schedule, maps);
  if (threadIdx.x < kConsumerThreads && !schedule.is_grouped())
    prefetch_scales<kLayout>(schedule, scales, TileScheduler(schedule, blockIdx.x).take());
  __syncthreads();

  // The shuffle shows the compiler that a warp takes one branch.
  const int producer_warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0) - kConsumerThreads / kWarpSize;
  // Scales are the last to arrive, so their warps find out where they are before they wait.
  if (producer_warp <= 0 || schedule.is_grouped()) wait_for_earlier_kernels(next);
  if (producer_warp < 0) {
    if constexpr (uses_setmaxnreg(TileM)) ptx::setmaxnreg_inc<kConsumerRegisters>();
    consume<TileM, Weights>(schedule, epilogue, partials, pipeline);
  } else {
    if constexpr (uses_setmaxnreg(TileM)) ptx::setmaxnreg_dec<kProducerRegisters>();
    if (producer_warp > 0) {
      try_select(typename Weights::ScaleTypes{}, scales.dtype, [&]<class Scale>(Scale) {
        load_scales<kLayout, Weights, Scale>(schedule, scales, pipeline, next);
      });
    } else if (threadIdx.x == kConsumerThreads) {
      load_operands<kLayout>(schedule, maps, pipeline);
    }
  }
}

}  // namespace quantops::cuda::gemm::sm90
