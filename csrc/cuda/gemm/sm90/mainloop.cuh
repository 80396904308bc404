// The consumers' mainloop. While the tensor cores work on one batch of wgmma, a warp dequantizes the next
// batch's A operands into a second set of registers.
#pragma once

#include "cuda/gemm/sm90/dequantizer.cuh"
#include "cuda/gemm/sm90/fragments.cuh"
#include "cuda/gemm/sm90/pipeline.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace quantops::cuda::gemm::sm90 {

template <Tile Shape, class Weights>
class Mainloop {
 public:
  static constexpr StageLayout kLayout = {Shape, Weights::Element::kBits};
  static constexpr int kBlocks = Shape.blocks();
  using Accumulators = float[kBlocks][Shape.m / 2];

  // Accumulates the next `k_tiles` stages.
  static __device__ __forceinline__ void run(Accumulators& accumulators, Pipeline<kLayout.bytes()>& pipeline,
                                             uint32_t k_tiles) {
    Batch a[2];
    uint32_t previous_stage = 0;  // its empty barrier
#pragma unroll 1
    for (uint32_t i = 0; i < k_tiles; ++i, pipeline.advance()) {
      pipeline.wait_until_full();
      const char* stage = pipeline.stage();
      const uint64_t x = ptx::swizzled_descriptor(pipeline.stage_address());
#pragma unroll
      for (int batch = 0; batch < kVectors / kBatchVectors; ++batch) {
        dequantize(a[batch % 2], stage, batch);
        multiply(accumulators, a[batch % 2], x, batch);
        ptx::wgmma_wait<1>();
        if (batch == 0) release(previous_stage, i != 0);
      }
      previous_stage = pipeline.empty();
    }
    ptx::wgmma_wait<0>();
    release(previous_stage, true);
#pragma unroll
    for (int i = 0; i < kBlocks * Shape.m / 2; ++i)
      ptx::pin(accumulators[i / (Shape.m / 2)][i % (Shape.m / 2)]);
  }

 private:
  // A row of a stage has four vectors of 16 bytes. Large tiles have no registers for batches of eight steps.
  static constexpr int kVectors = 4;
  static constexpr int kBatchVectors = Weights::kVectorSteps == 2 && kBlocks == 2 && Shape.m > 64 ? 1 : 2;
  static constexpr int kBatchSteps = kBatchVectors * Weights::kVectorSteps;
  static constexpr int kRowWords = kLayout.words_per_row(), kBatchWords = kBatchSteps / 2;
  using Batch = uint32_t[kBlocks][kBatchSteps][4];

  static __device__ __forceinline__ void dequantize(Batch& a, const char* stage, int batch) {
    const RowPair pair(threadIdx.x);
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int block = i / 2, half = i % 2;
      const uint32_t row = pair.row(half);
      const Words<kBatchWords> words = shared_at<Vector<kBatchWords>>(
          stage + kLayout.scales() + ((block * kBlockN + row) * kRowWords + batch * kBatchWords) * 4);
#pragma unroll
      for (int j = 0; j < kBatchVectors; ++j) {
        // TMA's 64-byte swizzle.
        const uint32_t offset =
            row * kLayout.kCodeRowBytes + ((batch * kBatchVectors + j) ^ row / 2 % 4) * 16;
        const auto pairs =
            Weights::decode(stage + kLayout.codes() + block * kBlockN * kLayout.kCodeRowBytes + offset,
                            words.at[j * Weights::kVectorSteps / 2], threadIdx.x % 4);
#pragma unroll
        for (int p = 0; p < 2 * Weights::kVectorSteps; ++p)
          a[block][j * Weights::kVectorSteps + p / 2][p % 2 * 2 + half] = pairs.at[p];
      }
    }
  }

  static __device__ __forceinline__ void multiply(Accumulators& accumulators, const Batch& a, uint64_t x,
                                                  int batch) {
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kBatchSteps * kBlocks; ++i) {
      const int block = i % kBlocks, step = i / kBlocks, k = (batch * kBatchSteps + step) * 16;
      const int offset = k / kLayout.kBoxK * kLayout.box_bytes() + k % kLayout.kBoxK * 2;
      ptx::wgmma_m64k16<typename Weights::Value, Shape.m>(accumulators[block], a[block][step],
                                                          x + offset / 16);
    }
    ptx::wgmma_commit();
  }

  static __device__ __forceinline__ void release(uint32_t empty_barrier, bool is_held) {
    __syncwarp();
    if (is_held && threadIdx.x % kWarpSize == 0) ptx::mbarrier_arrive(empty_barrier);
  }
};

}  // namespace quantops::cuda::gemm::sm90
