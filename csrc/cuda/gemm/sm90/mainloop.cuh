// The consumers' mainloop. While the tensor cores work on one batch of wgmma, a warp dequantizes the next
// batch's A operands into a second set of registers.
#pragma once

#include "cuda/gemm/sm90/dequantizer.cuh"
#include "cuda/gemm/sm90/fragments.cuh"
#include "cuda/gemm/sm90/pipeline.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace quantops::cuda::gemm::sm90 {

template <int TileM, class Weights>
class Mainloop {
 public:
  static constexpr StageLayout kLayout = {TileM, Weights::Element::kBits};
  using Accumulators = float[TileM / 2];

  // Accumulates the next `k_tiles` stages.
  static __device__ __forceinline__ void run(Accumulators& accumulators, Pipeline<kLayout.bytes()>& pipeline,
                                             uint32_t k_tiles) {
    Batch a[kBatches];
    uint32_t previous_stage = 0;  // its empty barrier
#pragma unroll 1
    for (uint32_t i = 0; i < k_tiles; ++i, pipeline.advance()) {
      pipeline.wait_until_full();
      const char* stage = pipeline.stage();
      const uint64_t x = ptx::swizzled_descriptor(pipeline.stage_address());
#pragma unroll
      for (int batch = 0; batch < kBatches; ++batch) {
        dequantize(a[batch], stage, batch);
        multiply(accumulators, a[batch], x, batch);
        ptx::wgmma_wait<1>();
        if (batch == 0 && i != 0) ptx::mbarrier_arrive(previous_stage);
      }
      previous_stage = pipeline.empty();
    }
    ptx::wgmma_wait<0>();
    ptx::mbarrier_arrive(previous_stage);
    unrolled<TileM / 2>([&](int i) { ptx::pin(accumulators[i]); });
  }

 private:
  // A row of a stage is four vectors of 16 bytes, and a step is 16 weights.
  static constexpr int kBatches = 2, kBatchVectors = 2, kBatchSteps = kBatchVectors * Weights::kVectorSteps;
  static constexpr int kRowWords = kLayout.words_per_row(), kBatchWords = kRowWords / kBatches;
  using Batch = uint32_t[kBatchSteps][4];

  static __device__ __forceinline__ void dequantize(Batch& a, const char* stage, int batch) {
    unrolled<2>([&](int half) {
      const uint32_t row = RowPair(threadIdx.x).row(half);
      const Words<kBatchWords> words = shared_at<Vector<kBatchWords>>(
          stage + kLayout.scales() + (row * kRowWords + batch * kBatchWords) * 4);
      unrolled<kBatchVectors>([&](int j) {
        // TMA's 64-byte swizzle.
        const uint32_t offset =
            row * kLayout.kCodeRowBytes + ((batch * kBatchVectors + j) ^ row / 2 % 4) * 16;
        const auto pairs = Weights::decode(stage + kLayout.codes() + offset,
                                           words.at[j * Weights::kVectorSteps / 2], threadIdx.x % 4);
        unrolled<2 * Weights::kVectorSteps>(
            [&](int i) { a[j * Weights::kVectorSteps + i / 2][i % 2 * 2 + half] = pairs.at[i]; });
      });
    });
  }

  static __device__ __forceinline__ void multiply(Accumulators& accumulators, const Batch& a, uint64_t x,
                                                  int batch) {
    ptx::wgmma_fence();
    unrolled<kBatchSteps>([&](int step) {
      const int k = (batch * kBatchSteps + step) * 16;
      const int offset = k / kLayout.kBoxK * kLayout.box_bytes() + k % kLayout.kBoxK * 2;
      ptx::wgmma_m64k16<typename Weights::Value, TileM>(accumulators, a[step], x + offset / 16);
    });
    ptx::wgmma_commit();
  }
};

}  // namespace quantops::cuda::gemm::sm90
