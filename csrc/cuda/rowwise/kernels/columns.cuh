// The kernel shape for scales that run down columns, and the general one for tiles of any size.
// A block takes a strip of columns and a slab of a band's rows, and each thread keeps to its own columns.
// Short bands take one launch. Otherwise one launch measures, and another quantizes.
#pragma once

#include "cuda/rowwise/kernels/summary.cuh"
#include "cuda/rowwise/stages/sinks/quantize.cuh"

namespace quantops::cuda {

template <int N, class T, bool IsAligned>
class Strip {
 public:
  static constexpr int kThreads = ColumnGrid::kThreads, kRowsPerStep = ColumnGrid::kRowsPerStep;

  explicit __device__ __forceinline__ Strip(const ColumnGrid& grid) : grid_(grid) {
    const uint32_t all_slabs = grid.by_strips.divide(blockIdx.x);
    band = grid.by_slabs.divide(all_slabs);
    slab = all_slabs - band * grid.slabs;
    width = N << grid.lanes_log2;
    first_col = int64_t{blockIdx.x - all_slabs * grid.strips} * width;
    offset = (threadIdx.x & ((1 << grid.lanes_log2) - 1)) * N;
    count_ = count_before<N>(grid.cols, first_col + offset);
    const Bands::Extent extent = grid.bands.rows_of(band);
    const int64_t in_band = int64_t{slab} * grid.slab_rows;
    const int lane_row = threadIdx.x >> grid.lanes_log2;
    first_row_ = extent.first_row + in_band + lane_row;
    rows_ = static_cast<int>(clamp<int64_t>(extent.rows - in_band, 0, grid.slab_rows)) - lane_row;
    if (count_ == 0) rows_ = 0;
    steps = static_cast<int>(ceil_div(grid.slab_rows << grid.lanes_log2, kThreads * kRowsPerStep));
  }

  __device__ __forceinline__ Place<IsAligned> place(int step, int j) const {
    const int ahead = (step * kRowsPerStep + j) * (kThreads >> grid_.lanes_log2);
    return {first_row_ + ahead, first_col + offset, ahead >= rows_ ? 0 : IsAligned ? N : count_};
  }

  // `chunks` holds one step, or several.
  template <int Count>
  __device__ __forceinline__ void load(const auto& x, int step, Chunk<T, N> (&chunks)[Count]) const {
#pragma unroll
    for (int j = 0; j < Count; ++j) chunks[j] = Chunk<T, N>::load(x, place(step, j));
  }

  // The range of the strip's column `threadIdx.x`. `chunks` is left with the last step's values.
  template <bool HasZeroPoint, int Count>
  __device__ __forceinline__ Range measure(const auto& x, Chunk<T, N> (&chunks)[Count]) const {
    constexpr int kWords = Chunk<T, N>::kWords;
    __shared__ PackedRange<T, HasZeroPoint> of_warps[kThreads / kWarpSize][kWarpSize * kWords];
    PackedRange<T, HasZeroPoint> packed[kWords] = {};
#pragma unroll 1
    for (int step = 0; step < steps; step += Count / kRowsPerStep) {
      load(x, step, chunks);
      for (const Chunk<T, N>& chunk : chunks) {
        for (int i = 0; i < kWords; ++i) packed[i].add(chunk.words.at[i]);
      }
    }
    const int lanes = 1 << grid_.lanes_log2, lane = threadIdx.x % kWarpSize;
    for (int distance = lanes; distance < kWarpSize; distance *= 2) {
      for (auto& each : packed) each.merge(each.of_lane(distance));
    }
    for (int i = 0; i < kWords; ++i) {
      if (lane < lanes) of_warps[threadIdx.x / kWarpSize][lane * kWords + i] = packed[i];
    }
    __syncthreads();
    if (threadIdx.x >= width) return {};
    PackedRange<T, HasZeroPoint> column = {};
    for (const auto& warp : of_warps) column.merge(warp[threadIdx.x / kPerWord<T>]);
    return threadIdx.x % kPerWord<T> == 0 ? column.at(0) : column.at(kPerWord<T> - 1);
  }

  uint32_t band, slab;
  int64_t first_col;
  unsigned width;
  int offset, steps;

 private:
  const ColumnGrid& grid_;
  int count_, rows_;
  std::conditional_t<IsAligned, uint32_t, int64_t> first_row_;
};

// With aligned 16-bit values, a thread has the registers to load two steps at once.
template <int N, class Map, class T, bool HasZeroPoint>
__global__ void __launch_bounds__(ColumnGrid::kThreads, ColumnGrid::kBlocksPerSm)
    measure_columns_kernel(NextKernel next, const __grid_constant__ ColumnGrid grid,
                           const __grid_constant__ typename Map::Rows x, char* scratch) {
  const Strip<N, T, Map::kIsAligned> strip(grid);
  wait_for_earlier_kernels(next);
  Chunk<T, N> chunks[ColumnGrid::kRowsPerStep * (Map::kIsAligned && T::kBits == 16 ? 2 : 1)];
  const Range range = strip.template measure<HasZeroPoint>(x, chunks);
  const int64_t col = strip.first_col + threadIdx.x;
  if (threadIdx.x < strip.width && col < grid.cols)
    grid.summary.at(scratch, strip.band, strip.slab)[col] = range;
}

inline __device__ __noinline__ float true_quotient(float dividend, float divisor) {
  return dividend / divisor;
}

// What a thread needs to quantize its columns. `mask` clears the codes of those without a usable scale.
template <int N, class Sink>
struct ColumnScales {
  using Element = typename Sink::Element;
  static constexpr bool kMultiplies = Sink::Format::Rule::kIsAlwaysPowerOfTwo;
  using Factor = std::conditional_t<kMultiplies, float, Divisor>;
  Factor factors[N];
  float zero_points[N];
  Words<N / kPerWord<Element>> mask;

  static __device__ __forceinline__ Factor factor_of(const Scale& scale, Range range) {
    if constexpr (kMultiplies)
      return Encoder<typename Sink::Format>::exact_inverse(scale);
    else
      return Divisor::of(Encoder<typename Sink::Format>::nonzero_divisor(scale, range));
  }

  template <class T>
  __device__ __forceinline__ void write_codes(const Sink& sink, const Chunk<T, N>& chunk, auto place,
                                              bool is_fast) const {
    Chunk<Element, N> packed;
    if constexpr (kMultiplies)
      packed = encode_quotients<Element>(chunk, [&](float value, int i) { return value * factors[i]; });
    else
      packed = divide(chunk.widen(), is_fast);
    for (int i = 0; i < packed.kWords; ++i) packed.words.at[i] &= mask.at[i];
    packed.store(sink.codes, place);
  }

  __device__ __forceinline__ Chunk<Element, N> divide(Floats<N> values, bool is_fast) const {
    if (__builtin_expect(is_fast, 1)) {
      for (int i = 0; i < N; ++i) values.at[i] = factors[i].quotient(values.at[i]);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) values.at[i] = true_quotient(values.at[i], factors[i].value());
    }
    if constexpr (Sink::kHasZeroPoint) {
      for (int i = 0; i < N; ++i) values.at[i] = add_zero_point(values.at[i], zero_points[i]);
    }
    return Chunk<Element, N>::narrow(values);
  }
};

template <int N, class Map, class T, class Sink>
__global__ void __launch_bounds__(ColumnGrid::kThreads,
                                  T::kBits == 16 && !Sink::kHasZeroPoint ? ColumnGrid::kBlocksPerSm : 2)
    column_kernel(NextKernel next, const __grid_constant__ ColumnGrid grid,
                  const __grid_constant__ typename Map::Rows x, const __grid_constant__ Sink sink,
                  char* scratch) {
  constexpr int kThreads = ColumnGrid::kThreads, kRowsPerStep = ColumnGrid::kRowsPerStep;
  using Element = typename Sink::Element;
  __shared__ typename ColumnScales<N, Sink>::Factor factors[kThreads];
  __shared__ float zero_points[kThreads];
  __shared__ bool is_usable[kThreads];
  const Strip<N, T, Map::kIsAligned> strip(grid);
  const int64_t col = strip.first_col + threadIdx.x, tile = grid.by_tile_cols.divide(col);
  const bool has_column = threadIdx.x < strip.width && col < grid.cols;

  wait_for_earlier_kernels(next);
  Chunk<T, N> chunks[kRowsPerStep];
  Range range;
  if (!grid.summary.is_present()) {
    range = strip.template measure<Sink::kHasZeroPoint>(x, chunks);
  } else {
    strip.load(x, strip.steps - 1, chunks);
    if (has_column) range = read_summary(grid.summary, scratch, strip.band, col);
  }
  range = merge_lanes<Sink::kHasZeroPoint>(range, grid.merged_cols);
  bool is_fast = true;
  if (threadIdx.x < strip.width) {
    const Scale scale = sink.scale_of(range);
    sink.write_scale(strip.band,
                     {tile, 1, has_column && strip.slab == 0 && col == tile * grid.tile_cols, false,
                      sink.writer.locate(strip.band, tile)},
                     scale);
    factors[threadIdx.x] = ColumnScales<N, Sink>::factor_of(scale, range);
    zero_points[threadIdx.x] = scale.zero_point;
    is_usable[threadIdx.x] = scale.is_usable;
    is_fast = Encoder<typename Sink::Format>::takes_fast_path(scale, range, sink.choice.options) ||
              !scale.is_usable;
  }
  is_fast = __syncthreads_and(is_fast);

  ColumnScales<N, Sink> scales = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    constexpr uint32_t kCodeMask = (1u << Element::kBits) - 1;
    scales.factors[i] = factors[strip.offset + i];
    scales.zero_points[i] = zero_points[strip.offset + i];
    if (is_usable[strip.offset + i])
      scales.mask.at[i / kPerWord<Element>] |= kCodeMask << (i % kPerWord<Element> * Element::kBits);
  }
  // Backwards, to start on what is still in a cache.
#pragma unroll 1
  for (int step = strip.steps - 1; step >= 0; --step) {
#pragma unroll
    for (int j = 0; j < kRowsPerStep; ++j) {
      const auto place = strip.place(step, j);
      if (place.count > 0) scales.write_codes(sink, chunks[j], place, is_fast);
    }
    if (step > 0) strip.load(x, step - 1, chunks);
  }
}

}  // namespace quantops::cuda
