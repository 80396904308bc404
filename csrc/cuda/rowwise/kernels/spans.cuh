// The kernel shape for one scale over more values than a block holds, such as a whole tensor.
// The first launch leaves each block's range in scratch. The second merges them and quantizes,
// going backwards so that it starts on what is still in the L2 cache.
#pragma once

#include "cuda/rowwise/kernels/padding.cuh"
#include "cuda/rowwise/stages/sinks/quantize.cuh"

namespace quantops::cuda {

template <int N, class T, bool IsAligned>
class SpanWalk {
 public:
  static constexpr int kThreads = SpanGrid::kThreads, kChunksPerStep = SpanGrid::kChunksPerStep;

  explicit __device__ __forceinline__ SpanWalk(const SpanGrid& grid) : grid_(grid) {
    span = grid.by_parts.divide(blockIdx.x);
    part = blockIdx.x - span * grid.parts;
    band = grid.by_per_band.divide(span);
    group = span - band * grid.per_band;
    rows_ = grid.bands.rows_of(band);
    first_col_ = group * grid.tile_cols;
    width_ = at_most(grid.tile_cols, grid.cols - first_col_);
  }

  __device__ __forceinline__ Place<IsAligned> place(int64_t step, int j) const {
    const int64_t chunk = ((step * grid_.parts + part) * kChunksPerStep + j) * kThreads + threadIdx.x;
    if (rows_.rows == 1) return {rows_.first_row, first_col_ + chunk * N, count_before<N>(width_, chunk * N)};
    const int64_t row = grid_.by_chunks_per_row.divide(chunk), col = (chunk - row * grid_.chunks_per_row) * N;
    return {rows_.first_row + row, first_col_ + col, row < rows_.rows ? count_before<N>(width_, col) : 0};
  }

  __device__ __forceinline__ void load(const auto& x, int64_t step,
                                       Chunk<T, N> (&chunks)[kChunksPerStep]) const {
#pragma unroll
    for (int j = 0; j < kChunksPerStep; ++j) chunks[j] = Chunk<T, N>::load(x, place(step, j));
  }

  // Depends on all that the kernel will read, for `compute_now`.
  __device__ __forceinline__ const char* inputs(const auto& x, const RowMask& mask,
                                                const char* scratch) const {
    const auto first = place(0, 0);
    return all_of(x.template at<T>(first.row, first.col), mask.expert_ids.data, scratch + grid_.ranges);
  }

  uint32_t span, part, band, group;

 private:
  const SpanGrid& grid_;
  Bands::Extent rows_;
  int64_t first_col_, width_;
};

// Only spans of one row are ever masked, so a band is a row here.
template <int N, class Map, class T, bool HasZeroPoint>
__global__ void __launch_bounds__(SpanGrid::kThreads)
    measure_spans_kernel(NextKernel next, const __grid_constant__ SpanGrid grid,
                         const __grid_constant__ typename Map::Rows x, const __grid_constant__ Map map,
                         char* scratch) {
  const SpanWalk<N, T, Map::kIsAligned> walk(grid);
  compute_now(walk.inputs(x, map.mask, scratch));
  wait_for_earlier_kernels(next);
  if (map.mask.skips(walk.band)) return;
  PackedRange<T, HasZeroPoint> packed = {};
#pragma unroll 1
  for (int64_t step = 0; step < grid.steps; ++step) {
    Chunk<T, N> chunks[SpanGrid::kChunksPerStep];
    walk.load(x, step, chunks);
    for (const auto& chunk : chunks) packed.add(chunk);
  }
  const Range range = merge_block<HasZeroPoint>(packed.total());
  if (threadIdx.x == 0) reinterpret_cast<Range*>(scratch + grid.ranges)[blockIdx.x] = range;
}

template <int N, class Map, class T, class Sink>
__global__ void __launch_bounds__(SpanGrid::kThreads, 4)
    span_kernel(NextKernel next, const __grid_constant__ SpanGrid grid,
                const __grid_constant__ typename Map::Rows x, const __grid_constant__ Sink sink,
                const __grid_constant__ Map map, const char* scratch) {
  constexpr int kThreads = SpanGrid::kThreads, kChunksPerStep = SpanGrid::kChunksPerStep;
  if (clears_padding(grid.padding, next)) return;
  const SpanWalk<N, T, Map::kIsAligned> walk(grid);
  Group group = {walk.group, 1, walk.part == 0 && threadIdx.x == 0, walk.group == grid.per_band - 1,
                 sink.writer.locate(walk.band, walk.group)};
  compute_now(walk.inputs(x, map.mask, scratch), group.scale, sink.codes.data);
  wait_for_earlier_kernels(next);
  if (map.mask.skips(walk.band)) {
    for (int64_t i = 0; i < grid.steps * kChunksPerStep; ++i) {
      sink.template skip<N>(walk.place(i / kChunksPerStep, i % kChunksPerStep), group, map.mask);
      group.is_first_lane = false;
    }
    return;
  }
  Chunk<T, N> chunks[kChunksPerStep];
  if constexpr (Sink::Format::kHasCodes) walk.load(x, grid.steps - 1, chunks);
  Range range;
  const Range* ranges =
      reinterpret_cast<const Range*>(scratch + grid.ranges) + int64_t{walk.span} * grid.parts;
#pragma unroll 4
  for (uint32_t part = threadIdx.x; part < grid.parts; part += kThreads) range.merge(ranges[part]);
  range = merge_block<Sink::kHasZeroPoint>(range);
  const Scale scale = sink.scale_of(range);
  sink.write_scale(walk.band, group, scale);
  if constexpr (Sink::Format::kHasCodes) {
#pragma unroll 1
    for (int64_t step = grid.steps - 1; step >= 0; --step) {
#pragma unroll
      for (int j = 0; j < kChunksPerStep; ++j) sink.write_codes(chunks[j], walk.place(step, j), scale, range);
      if (step > 0) walk.load(x, step - 1, chunks);
    }
  }
}

}  // namespace quantops::cuda
