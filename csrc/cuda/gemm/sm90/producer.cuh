// The producer warpgroup. One thread brings x and the codes by TMA. Rows of scales seldom have the alignment
// that TMA needs, so the other three warps load those, and take the stages in turns.
#pragma once

#include "cuda/gemm/sm90/dequantizer.cuh"
#include "cuda/gemm/sm90/launchers.h"
#include "cuda/gemm/sm90/pipeline.cuh"
#include "cuda/gemm/sm90/scheduler.h"
#include "cuda/ptx/tma.cuh"

namespace quantops::cuda::gemm::sm90 {

// L2 is coherent, so this is safe while the kernel before may still be writing.
template <StageLayout Layout>
__device__ __forceinline__ void prefetch_first_codes(const Schedule& schedule, const TensorMaps& maps) {
  constexpr uint32_t kKTiles = 4;
  const Work work = TileScheduler(schedule, blockIdx.x).take();
  ptx::prefetch_tensormap(maps.x);
#pragma unroll 1
  for (uint32_t k_tile = work.first_k_tile; k_tile < min(work.first_k_tile + kKTiles, work.end_k_tile);
       ++k_tile)
    ptx::cp_async_bulk_prefetch_tensor(maps.codes, k_tile * Layout.kCodeRowBytes,
                                       work.n_tile * Layout.tile.n);
}

template <StageLayout Layout>
__device__ __forceinline__ void load_operands(const Schedule& schedule, const TensorMaps& maps,
                                              Pipeline<Layout.bytes()> pipeline) {
  for (TileScheduler scheduler(schedule, blockIdx.x); scheduler.has_work();) {
    const Work work = scheduler.take();
#pragma unroll 1
    for (uint32_t k_tile = work.first_k_tile; k_tile < work.end_k_tile; ++k_tile, pipeline.advance()) {
      pipeline.wait_until_empty();
      const uint32_t stage = pipeline.stage_address(), full = pipeline.full();
      ptx::mbarrier_arrive_expect_tx(full, Layout.scales());
      ptx::cp_async_bulk_tensor(stage + Layout.codes(), maps.codes, k_tile * Layout.kCodeRowBytes,
                                work.n_tile * Layout.tile.n, full);
#pragma unroll
      for (int box = 0; box < Layout.tile_k() / Layout.kBoxK; ++box)
        ptx::cp_async_bulk_tensor(stage + box * Layout.box_bytes(), maps.x,
                                  k_tile * Layout.tile_k() + box * Layout.kBoxK, work.m_tile * Layout.tile.m,
                                  full);
    }
  }
}

// Where the scales of each 32 weights are.
struct ScaleSource {
  explicit ScaleSource(const Gemm& gemm)
      : data(gemm.weights.scales.rows.data),
        group_stride(gemm.weights.scales.group_stride),
        row_stride(static_cast<uint32_t>(gemm.weights.scales.rows.stride)),
        by_group_size(static_cast<uint32_t>(gemm.weights.tiling.group_size(gemm.k))),
        by_tile_rows(static_cast<uint32_t>(at_most(gemm.weights.tiling.tile_rows, gemm.n))),
        dtype(gemm.weights.scales.dtype) {}

  const char* data;
  int64_t group_stride;
  uint32_t row_stride;
  Divider32 by_group_size, by_tile_rows;
  DType dtype;
};

// A lane keeps to one word of every few rows. Rows and columns past the end repeat the last. TMA gives them
// zeros for codes and x, and the last scale of a row is one that its sum has anyway.
template <StageLayout Layout, class Weights, class Scale>
__device__ __forceinline__ void load_scales(const Schedule& schedule, const ScaleSource& source,
                                            Pipeline<Layout.bytes()> pipeline, uint32_t scale_warp) {
  using Stored = typename Weights::template StoredScales<Scale>;
  constexpr int kRowWords = Layout.words_per_row(), kRowsAtOnce = kWarpSize / kRowWords;
  constexpr int kWords = Layout.tile.n / kRowsAtOnce;
  const uint32_t lane = threadIdx.x % kWarpSize, last_k = (schedule.k - 1) / Layout.kWordK * Layout.kWordK;
  uint32_t turn = scale_warp;
  for (TileScheduler scheduler(schedule, blockIdx.x); scheduler.has_work();) {
    const Work work = scheduler.take();
#pragma unroll 1
    for (uint32_t k_tile = work.first_k_tile; k_tile < work.end_k_tile; ++k_tile, pipeline.advance()) {
      if (turn-- != 0) continue;
      turn = kScaleWarps - 1;
      const uint32_t k = min(k_tile * Layout.tile_k() + lane % kRowWords * Layout.kWordK, last_k);
      const char* column = source.data + source.by_group_size.divide(k) * source.group_stride;
      uint32_t first_row = work.n_tile * Layout.tile.n + lane / kRowWords;
      asm volatile("" : "+r"(first_row));  // there are no registers to keep each row's address in
      uint32_t stored[kWords];
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const uint32_t row = min(first_row + i * kRowsAtOnce, schedule.n - 1);
        const uint32_t band = Weights::Element::kBits == 8 ? source.by_tile_rows.divide(row) : row;
        stored[i] = global_at<Stored>(column + uint64_t{band} * source.row_stride);
      }
      pipeline.wait_until_empty();
      uint32_t* words = reinterpret_cast<uint32_t*>(pipeline.stage() + Layout.scales()) + lane;
#pragma unroll
      for (int i = 0; i < kWords; ++i) words[i * kWarpSize] = Weights::template scale_word<Scale>(stored[i]);
      ptx::mbarrier_arrive(pipeline.full());
    }
  }
}

}  // namespace quantops::cuda::gemm::sm90
