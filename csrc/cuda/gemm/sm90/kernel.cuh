// The persistent, warp-specialised GEMM. The weights are wgmma's A operand, dequantized in registers, and x
// is its B operand in shared memory.
#pragma once

#include "cuda/gemm/sm90/mainloop.cuh"
#include "cuda/gemm/sm90/producer.cuh"

namespace quantops::cuda::gemm::sm90 {

// Together they take the registers that the kernel starts with.
inline constexpr int kProducerRegisters = 56, kConsumerRegisters = 224;

template <Tile Shape, class Weights, class Ring>
__device__ __forceinline__ void consume(const Schedule& schedule,
                                        const Epilogue<typename Weights::Value>& epilogue, float4* partials,
                                        Ring pipeline) {
  using Loop = Mainloop<Shape, Weights>;
  using Writer = FragmentWriter<typename Weights::Value>;
  for (TileScheduler scheduler(schedule, blockIdx.x); scheduler.has_work();) {
    const Work work = scheduler.take();
    Writer writers[Loop::kBlocks];
#pragma unroll
    for (int block = 0; block < Loop::kBlocks; ++block)
      writers[block] = Writer(epilogue, work.n_tile * Shape.n + block * kBlockN, schedule.n);
    typename Loop::Accumulators accumulators = {};
    Loop::run(accumulators, pipeline, work.end_k_tile - work.first_k_tile);

    const uint32_t first_m = work.m_tile * Shape.m;
    if (work.partial == Work::kWhole) {
#pragma unroll
      for (int block = 0; block < Loop::kBlocks; ++block)
        writers[block].store(epilogue, accumulators[block], first_m, schedule.m, schedule.n);
      continue;
    }
    constexpr int kFragments = Shape.m / 8;
#pragma unroll
    for (int i = 0; i < Loop::kBlocks * kFragments; ++i) {
      const float* sums = accumulators[i / kFragments] + i % kFragments * 4;
      if (first_m + i % kFragments * 8 < schedule.m)
        *partial_fragment(partials, Shape, work.partial, i) = {sums[0], sums[1], sums[2], sums[3]};
    }
  }
}

template <int TileM, int TileN, class Weights>
__global__ void __launch_bounds__(kThreads, 1)
    wgmma_kernel(NextKernel next, const __grid_constant__ TensorMaps maps,
                 const __grid_constant__ Schedule schedule, const __grid_constant__ ScaleSource scales,
                 const __grid_constant__ Epilogue<typename Weights::Value> epilogue, float4* partials) {
  constexpr Tile kTile = {TileM, TileN};
  constexpr StageLayout kLayout = {kTile, Weights::Element::kBits};
  static_assert(kLayout.bytes() % 1024 == 0, "the swizzle repeats every 1024 bytes");
  extern __shared__ __align__(1024) char ring[];
  const Pipeline<kLayout.bytes()> pipeline(ring, schedule.stages);
  if (threadIdx.x == 0) pipeline.initialize();
  if (threadIdx.x == kConsumerThreads) prefetch_first_codes<kLayout>(schedule, maps);
  __syncthreads();
  wait_for_earlier_kernels(next);

  // The shuffle shows the compiler that a warp takes one branch.
  const int producer_warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0) - kConsumerThreads / kWarpSize;
  if (producer_warp < 0) {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    consume<kTile, Weights>(schedule, epilogue, partials, pipeline);
  } else {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    if (producer_warp > 0) {
      try_select(typename Weights::ScaleTypes{}, scales.dtype, [&]<class Scale>(Scale) {
        load_scales<kLayout, Weights, Scale>(schedule, scales, pipeline, producer_warp - 1);
      });
    } else if (threadIdx.x == kConsumerThreads) {
      load_operands<kLayout>(schedule, maps, pipeline);
    }
  }
}

}  // namespace quantops::cuda::gemm::sm90
