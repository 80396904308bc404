// The kernel shape for scales that run down columns, and the general one for tiles of any size.
// A block takes a strip of columns and a slab of a band's rows, and each thread keeps to its own columns.
// Short bands take one launch. Otherwise one launch measures, and another quantizes.
#include <bit>

#include "cuda/kernels.h"
#include "cuda/sinks.cuh"
#include "cuda/tuning.h"

namespace quantops::cuda {
namespace {

constexpr int N = 8;
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kRowsPerStep = 4;

// Ranges in scratch, as [band][slab][entry], where an entry covers `by_entry_cols` columns.
struct Summary {
  Range* ranges = nullptr;
  int64_t slabs = 0, entries = 0;
  Divider64 by_entry_cols;
};

struct ColumnGrid {
  Rows x;
  int64_t cols, tile_cols, slab_rows;
  Bands bands;
  Divider64 by_tile_cols;
  uint32_t strips, slabs;
  Divider32 by_strips, by_slabs;
  int lanes_log2;
  int merged_cols;  // adjacent columns whose ranges the block still has to merge
  NextKernel next;
  Summary summary;
};

template <class T, bool IsRegular>
class Strip {
 public:
  explicit __device__ __forceinline__ Strip(const ColumnGrid& grid) : grid_(grid) {
    const uint32_t all_slabs = grid.by_strips.divide(blockIdx.x);
    band = grid.by_slabs.divide(all_slabs);
    slab = all_slabs - band * grid.slabs;
    width = N << grid.lanes_log2;
    first_col = int64_t{blockIdx.x - all_slabs * grid.strips} * width;
    offset = (threadIdx.x & ((1 << grid.lanes_log2) - 1)) * N;
    count_ = count_before<N>(grid.cols, first_col + offset);
    const Bands::Span span = grid.bands.span(band);
    first_row_ = span.first_row + slab * grid.slab_rows + (threadIdx.x >> grid.lanes_log2);
    end_row_ = span.first_row + at_most((slab + 1) * grid.slab_rows, span.rows);
    steps = static_cast<int>(ceil_div(grid.slab_rows << grid.lanes_log2, kThreads * kRowsPerStep));
  }

  __device__ __forceinline__ Place<IsRegular> place(int step, int j) const {
    const int64_t row = first_row_ + (int64_t{step} * kRowsPerStep + j) * (kThreads >> grid_.lanes_log2);
    return {row, first_col + offset, row < end_row_ ? count_ : 0};
  }

  // `chunks` holds one step, or several.
  template <int Count>
  __device__ __forceinline__ void load(int step, Chunk<T, N> (&chunks)[Count]) const {
#pragma unroll
    for (int j = 0; j < Count; ++j) chunks[j] = Chunk<T, N>::load(grid_.x, place(step, j));
  }

  // The range of the strip's column `threadIdx.x`. `chunks` is left with the last step's values.
  template <bool IsSigned, int Count>
  __device__ __forceinline__ Range measure(Chunk<T, N> (&chunks)[Count]) const {
    constexpr int kWords = Chunk<T, N>::kWords;
    __shared__ PackedRange<T, IsSigned> of_warps[kWarps][kWarpSize * kWords];
    PackedRange<T, IsSigned> packed[kWords] = {};
#pragma unroll 1
    for (int step = 0; step < steps; step += Count / kRowsPerStep) {
      load(step, chunks);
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
    PackedRange<T, IsSigned> column = {};
    for (const auto& warp : of_warps) column.merge(warp[threadIdx.x / kPerWord<T>]);
    return threadIdx.x % kPerWord<T> == 0 ? column.at(0) : column.at(kPerWord<T> - 1);
  }

  uint32_t band, slab;
  int64_t first_col;
  unsigned width;
  int offset, steps;

 private:
  const ColumnGrid& grid_;
  int count_;
  int64_t first_row_, end_row_;
};

template <class T, bool IsRegular, bool IsSigned>
__global__ void __launch_bounds__(kThreads, tuning::kColumnBlocksPerSm)
    measure_columns_kernel(const __grid_constant__ ColumnGrid grid) {
  const Strip<T, IsRegular> strip(grid);
  wait_for_earlier_kernels(grid.next);
  Chunk<T, N> chunks[kRowsPerStep * (IsRegular && T::kBits == 16 ? tuning::kMeasuredColumnSteps : 1)];
  const Range range = strip.template measure<IsSigned>(chunks);
  const int64_t col = strip.first_col + threadIdx.x;
  if (threadIdx.x < strip.width && col < grid.cols) {
    grid.summary.ranges[(int64_t{strip.band} * grid.slabs + strip.slab) * grid.cols + col] = range;
  }
}

// A warp merges the slabs and columns of one tile.
__global__ void __launch_bounds__(kThreads)
    merge_tiles_kernel(Summary columns, Summary tiles, int64_t tile_cols, int64_t count) {
  const int64_t tile = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  wait_for_earlier_kernels({true});
  if (tile >= count) return;
  const int64_t band = tile / tiles.entries, first_col = tile % tiles.entries * tile_cols;
  const int64_t width = at_most(tile_cols, columns.entries - first_col);
  Range range;
  for (int64_t i = threadIdx.x % kWarpSize; i < columns.slabs * width; i += kWarpSize) {
    range.merge(columns.ranges[(band * columns.slabs + i / width) * columns.entries + first_col + i % width]);
  }
  range = merge_warp<true>(range);
  if (threadIdx.x % kWarpSize == 0) tiles.ranges[tile] = range;
}

__device__ __forceinline__ Range read_summary(const Summary& summary, int64_t band, int64_t col) {
  const Range* ranges =
      summary.ranges + band * summary.slabs * summary.entries + summary.by_entry_cols.divide(col);
  Range range;
#pragma unroll 8
  for (int slab = 0; slab < static_cast<int>(summary.slabs); ++slab)
    range.merge(ranges[slab * summary.entries]);
  return range;
}

__device__ __noinline__ float true_quotient(float dividend, float divisor) { return dividend / divisor; }

// What a thread needs to quantize its columns. `mask` clears the codes of those without a usable scale.
template <class Sink>
struct ColumnScales {
  using Element = typename Sink::Element;
  static constexpr bool kMultiplies = Sink::Rule::kIsAlwaysPowerOfTwo;
  using Factor = std::conditional_t<kMultiplies, float, Divisor>;
  Factor factors[N];
  float offsets[N];
  Words<N / kPerWord<Element>> mask;

  static __device__ __forceinline__ Factor factor_of(const Scale& scale, Range range) {
    if constexpr (kMultiplies)
      return Sink::exact_inverse(scale);
    else
      return Divisor::of(Sink::nonzero_divisor(scale, range));
  }

  template <class T>
  __device__ __forceinline__ void write_codes(const Sink& sink, const Chunk<T, N>& chunk, auto place,
                                              bool is_quick) const {
    Chunk<Element, N> packed;
    if constexpr (kMultiplies)
      packed = encode_quotients<Element>(chunk, [&](float value, int i) { return value * factors[i]; });
    else
      packed = divide(chunk.widen(), is_quick);
    for (int i = 0; i < packed.kWords; ++i) packed.words.at[i] &= mask.at[i];
    packed.store(sink.codes, place);
  }

  __device__ __forceinline__ Chunk<Element, N> divide(Floats<N> values, bool is_quick) const {
    if (__builtin_expect(is_quick, 1)) {
      for (int i = 0; i < N; ++i) values.at[i] = factors[i].quotient(values.at[i]);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) values.at[i] = true_quotient(values.at[i], factors[i].value());
    }
    if constexpr (Sink::kIsSigned) {
      for (int i = 0; i < N; ++i) values.at[i] = add_offset(values.at[i], offsets[i]);
    }
    return Chunk<Element, N>::narrow(values);
  }
};

template <class T, bool IsRegular, class Sink>
__global__ void __launch_bounds__(kThreads, T::kBits == 16 && !Sink::kIsSigned ? 3 : 2)
    quantize_columns_kernel(const __grid_constant__ ColumnGrid grid, const __grid_constant__ Sink sink) {
  using Element = typename Sink::Element;
  __shared__ typename ColumnScales<Sink>::Factor factors[kThreads];
  __shared__ float offsets[kThreads];
  __shared__ bool is_usable[kThreads];
  const Strip<T, IsRegular> strip(grid);
  const int64_t col = strip.first_col + threadIdx.x, tile = grid.by_tile_cols.divide(col);
  const bool has_column = threadIdx.x < strip.width && col < grid.cols;

  wait_for_earlier_kernels(grid.next);
  Chunk<T, N> chunks[kRowsPerStep];
  Range range;
  if (grid.summary.ranges == nullptr) {
    range = strip.template measure<Sink::kIsSigned>(chunks);
  } else {
    strip.load(strip.steps - 1, chunks);
    if (has_column) range = read_summary(grid.summary, strip.band, col);
  }
  range = merge_lanes<Sink::kIsSigned>(range, grid.merged_cols);
  bool is_quick = true;
  if (threadIdx.x < strip.width) {
    const Scale scale = sink.scale_of(range);
    sink.write_scale(strip.band,
                     {tile, 1, has_column && strip.slab == 0 && col == tile * grid.tile_cols, false,
                      sink.scales.at(strip.band, tile)},
                     scale);
    factors[threadIdx.x] = ColumnScales<Sink>::factor_of(scale, range);
    offsets[threadIdx.x] = scale.offset;
    is_usable[threadIdx.x] = scale.is_usable;
    is_quick = sink.is_quick(scale, range) || !scale.is_usable;
  }
  is_quick = __syncthreads_and(is_quick);

  ColumnScales<Sink> scales = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    constexpr uint32_t kCodeMask = (1u << Element::kBits) - 1;
    scales.factors[i] = factors[strip.offset + i];
    scales.offsets[i] = offsets[strip.offset + i];
    if (is_usable[strip.offset + i])
      scales.mask.at[i / kPerWord<Element>] |= kCodeMask << (i % kPerWord<Element> * Element::kBits);
  }
  // Backwards, to start on what is still in a cache.
#pragma unroll 1
  for (int step = strip.steps - 1; step >= 0; --step) {
#pragma unroll
    for (int j = 0; j < kRowsPerStep; ++j) {
      const auto place = strip.place(step, j);
      if (place.count > 0) scales.write_codes(sink, chunks[j], place, is_quick);
    }
    if (step > 0) strip.load(step - 1, chunks);
  }
}

Summary allocate_summary(Runtime& runtime, int64_t bands, int64_t slabs, int64_t entries,
                         int64_t entry_cols) {
  auto* ranges = static_cast<Range*>(runtime.scratch(bands * slabs * entries * sizeof(Range)));
  return {ranges, slabs, entries, Divider64(entry_cols)};
}

template <class T, class Format>
void quantize_columns_as(const Source& source, const Quantization& job, Runtime& runtime) {
  constexpr int64_t kMostSlabsReadByAThread = 32;
  const int64_t tile_rows = job.tiling.tile_rows, tile_cols = job.tiling.tile_cols,
                bands = job.tiling.bands(source.rows);
  const int64_t wanted_blocks = multiprocessors(runtime) * tuning::kColumnBlocksPerSm;
  const bool merges_in_warp = tile_cols <= kWarpSize && std::has_single_bit(static_cast<uint64_t>(tile_cols));
  const bool is_short = tile_rows <= tuning::kOneLaunchColumnRows;

  // A short band's strips are as narrow as it takes for one step to cover its rows, down to 64 bytes.
  int64_t lanes = is_short ? clamp<int64_t>(kThreads * kRowsPerStep >> ceil_log2(tile_rows), 4, kWarpSize)
                           : tuning::kColumnLanes;
  while (lanes > 4 &&
         (source.cols <= N * lanes / 2 || (is_short && 4 * bands * source.cols < wanted_blocks * N * lanes)))
    lanes /= 2;
  const int64_t strips = ceil_div(source.cols, N * lanes);
  const int64_t most_slabs = is_short ? 1 : at_least<int64_t>(wanted_blocks / (strips * bands), 1);
  const int64_t slab_rows = round_up(ceil_div(tile_rows, most_slabs), kThreads / lanes);
  const int64_t slabs = ceil_div(tile_rows, slab_rows), blocks = bands * slabs * strips;

  ColumnGrid grid = {source.x,
                     source.cols,
                     tile_cols,
                     slab_rows,
                     Bands(job.tiling),
                     Divider64(tile_cols),
                     static_cast<uint32_t>(strips),
                     static_cast<uint32_t>(slabs),
                     Divider32(strips),
                     Divider32(slabs),
                     ceil_log2(lanes),
                     merges_in_warp ? static_cast<int>(tile_cols) : 1,
                     NextKernel::ours(tile_rows <= tuning::kEarlyStartColumnRows),
                     {}};
  using Sink = Quantize<Format>;
  const Sink sink(job);
  const bool regular = is_regular(source, sink, N, N, N);
  if (slabs > 1 || !merges_in_warp) {
    grid.summary = allocate_summary(runtime, bands, slabs, source.cols, 1);
    launch(runtime,
           regular ? measure_columns_kernel<T, true, Sink::kIsSigned>
                   : measure_columns_kernel<T, false, Sink::kIsSigned>,
           blocks, kThreads, grid);
  }
  if (slabs > kMostSlabsReadByAThread || !merges_in_warp) {
    const Summary tiles = allocate_summary(runtime, bands, 1, job.scales.groups, tile_cols);
    const int64_t count = bands * job.scales.groups;
    launch(runtime, merge_tiles_kernel, ceil_div(count, kWarps), kThreads, grid.summary, tiles, tile_cols,
           count);
    grid.summary = tiles;
  }
  grid.next = NextKernel::anyones(grid.next.may_start_early);
  launch(runtime, regular ? quantize_columns_kernel<T, true, Sink> : quantize_columns_kernel<T, false, Sink>,
         blocks, kThreads, grid, sink);
}

}  // namespace

void quantize_columns(const Source& source, const Quantization& job, Runtime& runtime) {
  using Formats =
      List<Fp8Format, Int8Format, Fp8E5M2Format, AsymmetricInt8Format, AsymmetricUInt8Format, Mxfp4Format>;
  select(FloatTypes{}, source.dtype, [&]<class T>(T) {
    select(Formats{}, job.format,
           [&]<class Format>(Format) { quantize_columns_as<T, Format>(source, job, runtime); });
  });
}

}  // namespace quantops::cuda
