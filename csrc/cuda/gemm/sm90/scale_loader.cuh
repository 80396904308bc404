// Rows of scales seldom have the alignment that TMA needs, so three warps of the producer warpgroup load
// them. They share every stage, because the consumers move in lockstep, and would all wait for one whose
// scheduler is busy.
#pragma once

#include "cuda/gemm/sm90/dequantizer.cuh"
#include "cuda/gemm/sm90/pipeline.cuh"
#include "cuda/gemm/sm90/scheduler.h"
#include "cuda/ptx/prefetch.cuh"

namespace quantops::cuda::gemm::sm90 {

// Where the scales of each 32 weights are, and any zero points.
struct ScaleSource {
  struct Matrix {
    Matrix(const ScaleView& view, int64_t apart)
        : data(view.rows.data),
          expert_stride(apart),
          group_stride(view.group_stride),
          row_stride(static_cast<uint32_t>(view.rows.stride)) {}
    __device__ __forceinline__ const char* at(uint32_t expert, uint32_t band, uint32_t group) const {
      return data + expert * expert_stride + group * group_stride + uint64_t{band} * row_stride;
    }

    const char* data;
    int64_t expert_stride, group_stride;
    uint32_t row_stride;
  };

  ScaleSource(const Gemm& gemm, const GroupedGemm::Strides& strides)
      : scales(gemm.weights.scales, strides.scales),
        zero_points(gemm.weights.zero_points, strides.zero_points),
        by_group_size(static_cast<uint32_t>(gemm.weights.tiling.group_size(gemm.k))),
        by_tile_rows(static_cast<uint32_t>(at_most(gemm.weights.tiling.tile_rows, gemm.n))),
        dtype(gemm.weights.scales.dtype) {}

  Matrix scales, zero_points;
  Divider32 by_group_size, by_tile_rows;
  DType dtype;
};

// The consumers ask L2 for the start of the first work's scales, two threads for each row, while the kernel
// before still runs.
template <StageLayout Layout>
__device__ __forceinline__ void prefetch_scales(const Schedule& schedule, const ScaleSource& source,
                                                const Work& work) {
  constexpr uint32_t kKTilesApart = 8;
  const uint32_t band =
      source.by_tile_rows.divide(min(work.n_tile * kTileN + threadIdx.x / 2, schedule.n - 1));
  const uint32_t k_tile = min(work.first_k_tile + threadIdx.x % 2 * kKTilesApart, work.end_k_tile - 1);
  ptx::prefetch_l2(
      source.scales.at(work.expert, band, source.by_group_size.divide(k_tile * Layout.tile_k())));
}

// A thread keeps to one word of every few rows, and loads those of several K tiles at once. Rows and columns
// past the end repeat the last. TMA gives them zeros for x, and the last scale of a row is one that its sum
// has anyway.
template <StageLayout Layout, class Weights, class Scale>
__device__ __forceinline__ void load_scales(const Schedule& schedule, const ScaleSource& source,
                                            Pipeline<Layout.bytes()> pipeline, NextKernel next) {
  using Stored = typename Weights::template StoredScales<Scale>;
  constexpr int kRowWords = Layout.words_per_row(), kRowsAtOnce = kScaleThreads / kRowWords;
  constexpr int kRows = ceil_div(kTileN, kRowsAtOnce),
                kKTiles = Weights::kIsInt4 && uses_setmaxnreg(Layout.tile_m) ? 2 : 16 / kRowWords;
  const uint32_t thread = threadIdx.x - (kThreads - kScaleThreads),
                 last_k = (schedule.k - 1) / Layout.kWordK * Layout.kWordK;
  const bool has_last_row = (kRows - 1) * kRowsAtOnce + thread / kRowWords < kTileN;
  for (TileScheduler scheduler(schedule, blockIdx.x); scheduler.has_work();) {
    const Work work = scheduler.take();
#pragma unroll 1
    for (uint32_t k_tile = work.first_k_tile; k_tile < work.end_k_tile; k_tile += kKTiles) {
      uint32_t first_row = work.n_tile * kTileN + thread / kRowWords;
      asm volatile("" : "+r"(first_row));  // there are no registers to keep each row's address in
      const auto for_each_word = [&](auto visit) {
        unrolled<kKTiles>([&](int j) {
          const uint32_t group = source.by_group_size.divide(
              min((k_tile + j) * Layout.tile_k() + thread % kRowWords * Layout.kWordK, last_k));
          unrolled<kRows>([&](int i) {
            const uint32_t row = min(first_row + i * kRowsAtOnce, schedule.n - 1);
            visit(j, i, Weights::Element::kBits == 8 ? source.by_tile_rows.divide(row) : row, group);
          });
        });
      };
      compute_now(source.scales.at(work.expert, first_row,
                                   source.by_group_size.divide(min(k_tile * Layout.tile_k(), last_k))));
      wait_for_earlier_kernels(next);
      uint32_t stored[kKTiles][kRows], zero_points[kKTiles][kRows];
      for_each_word([&](int j, int i, uint32_t band, uint32_t group) {
        stored[j][i] = ptx::ld_with_l2_prefetch<Stored>(source.scales.at(work.expert, band, group));
        zero_points[j][i] = UInt4::kZeroPoint;
      });
      if (Weights::kIsInt4 && source.zero_points.data != nullptr) {
        for_each_word([&](int j, int i, uint32_t band, uint32_t group) {
          zero_points[j][i] =
              ptx::ld_with_l2_prefetch<uint8_t>(source.zero_points.at(work.expert, band, group));
        });
      }
      unrolled<kKTiles>([&](int j) {
        if (k_tile + j >= work.end_k_tile) return;
        pipeline.wait_until_empty();
        uint32_t* words = reinterpret_cast<uint32_t*>(pipeline.stage() + Layout.scales()) + thread;
        unrolled<kRows>([&](int i) {
          if (i + 1 < kRows || has_last_row)
            words[i * kScaleThreads] = Weights::template scale_word<Scale>(stored[j][i], zero_points[j][i]);
        });
        ptx::mbarrier_arrive(pipeline.full());
        pipeline.advance();
      });
    }
  }
}

}  // namespace quantops::cuda::gemm::sm90
