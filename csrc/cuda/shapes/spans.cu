// The kernel shape for one scale over more values than a block holds, such as a whole tensor.
// The first launch leaves each block's range in scratch. The second merges them and quantizes,
// going backwards so that it starts on what is still in the L2 cache.
#include "cuda/kernels.h"
#include "cuda/producers.cuh"
#include "cuda/shapes/padding.cuh"
#include "cuda/sinks.cuh"
#include "cuda/tuning.h"

namespace quantops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kChunksPerStep = 2;

// A span is a tile. Its `parts` blocks take its chunks in turns, a step at a time.
struct SpanGrid {
  Rows x;
  int64_t cols, tile_cols;
  Bands bands;
  uint32_t parts, per_band;
  Divider32 by_parts, by_per_band;
  int64_t chunks_per_row, steps;
  Divider64 by_chunks_per_row;
  Range* ranges;
  RowMask mask;
  NextKernel next = NextKernel::anyones(steps == 1);
  PaddingBlocks padding = {};
};

template <class T, bool IsRegular>
class SpanWalk {
 public:
  static constexpr int N = Load<T>::kQuantizedChunk;

  explicit __device__ __forceinline__ SpanWalk(const SpanGrid& grid) : grid_(grid) {
    span = grid.by_parts.divide(blockIdx.x);
    part = blockIdx.x - span * grid.parts;
    band = grid.by_per_band.divide(span);
    group = span - band * grid.per_band;
    rows_ = grid.bands.span(band);
    first_col_ = group * grid.tile_cols;
    width_ = at_most(grid.tile_cols, grid.cols - first_col_);
  }

  // Only spans of one row are ever masked.
  __device__ __forceinline__ bool is_skipped() const { return grid_.mask.skips(band); }

  __device__ __forceinline__ Place<IsRegular> place(int64_t step, int j) const {
    const int64_t chunk = ((step * grid_.parts + part) * kChunksPerStep + j) * kThreads + threadIdx.x;
    if (rows_.rows == 1) return {rows_.first_row, first_col_ + chunk * N, count_before<N>(width_, chunk * N)};
    const int64_t row = grid_.by_chunks_per_row.divide(chunk), col = (chunk - row * grid_.chunks_per_row) * N;
    return {rows_.first_row + row, first_col_ + col, row < rows_.rows ? count_before<N>(width_, col) : 0};
  }

  __device__ __forceinline__ void load(int64_t step, Chunk<T, N> (&chunks)[kChunksPerStep]) const {
#pragma unroll
    for (int j = 0; j < kChunksPerStep; ++j) chunks[j] = Chunk<T, N>::load(grid_.x, place(step, j));
  }

  uint32_t span, part, band, group;

 private:
  const SpanGrid& grid_;
  Bands::Span rows_;
  int64_t first_col_, width_;
};

template <class T, bool IsRegular, bool IsSigned>
__global__ void __launch_bounds__(kThreads) measure_spans_kernel(const __grid_constant__ SpanGrid grid) {
  const SpanWalk<T, IsRegular> walk(grid);
  wait_for_earlier_kernels({true});
  if (walk.is_skipped()) return;
  PackedRange<T, IsSigned> packed = {};
#pragma unroll 1
  for (int64_t step = 0; step < grid.steps; ++step) {
    Chunk<T, Load<T>::kQuantizedChunk> chunks[kChunksPerStep];
    walk.load(step, chunks);
    for (const auto& chunk : chunks) packed.add(chunk);
  }
  const Range range = merge_block<IsSigned>(packed.total());
  if (threadIdx.x == 0) grid.ranges[blockIdx.x] = range;
}

template <class T, bool IsRegular, class Sink>
__global__ void __launch_bounds__(kThreads, 4)
    quantize_spans_kernel(const __grid_constant__ SpanGrid grid, const __grid_constant__ Sink sink) {
  constexpr int N = Load<T>::kQuantizedChunk;
  if (grid.padding.run(grid.next)) return;
  const SpanWalk<T, IsRegular> walk(grid);
  Group group = {walk.group, 1, walk.part == 0 && threadIdx.x == 0, walk.group == grid.per_band - 1,
                 sink.scales.at(walk.band, walk.group)};
  wait_for_earlier_kernels(grid.next);
  if (walk.is_skipped()) {
    for (int64_t i = 0; i < grid.steps * kChunksPerStep; ++i) {
      sink.template skip<N>(walk.place(i / kChunksPerStep, i % kChunksPerStep), group, grid.mask);
      group.is_first_lane = false;
    }
    return;
  }
  Chunk<T, N> chunks[kChunksPerStep];
  if constexpr (Sink::Format::kHasCodes) walk.load(grid.steps - 1, chunks);
  Range range;
  const Range* ranges = grid.ranges + int64_t{walk.span} * grid.parts;
#pragma unroll 4
  for (uint32_t part = threadIdx.x; part < grid.parts; part += kThreads) range.merge(ranges[part]);
  range = merge_block<Sink::kIsSigned>(range);
  const Scale scale = sink.scale_of(range);
  sink.write_scale(walk.band, group, scale);
  if constexpr (Sink::Format::kHasCodes) {
#pragma unroll 1
    for (int64_t step = grid.steps - 1; step >= 0; --step) {
#pragma unroll
      for (int j = 0; j < kChunksPerStep; ++j) sink.write_codes(chunks[j], walk.place(step, j), scale, range);
      if (step > 0) walk.load(step - 1, chunks);
    }
  }
}

template <class T, class Format>
void quantize_spans(const Source& source, const Quantization& job, Runtime& runtime) {
  const int64_t tile_cols = group_size_of(source, job),
                spans = job.tiling.bands(source.rows) * job.scales.groups;
  constexpr int N = Load<T>::kQuantizedChunk;
  const int64_t chunks_per_row = ceil_div(tile_cols, N);
  const int64_t turns = ceil_div(chunks_per_row * job.tiling.tile_rows, kThreads * kChunksPerStep);
  const int64_t most_parts =
      at_least<int64_t>(multiprocessors(runtime) * tuning::kSpanBlocksPerSm / spans, 1);
  const int64_t steps = ceil_div(turns, most_parts);
  const auto parts = static_cast<uint32_t>(ceil_div(turns, steps)),
             per_band = static_cast<uint32_t>(job.scales.groups);
  const int64_t blocks = spans * parts;
  SpanGrid grid = {source.x,
                   source.cols,
                   tile_cols,
                   Bands(job.tiling),
                   parts,
                   per_band,
                   Divider32(parts),
                   Divider32(per_band),
                   chunks_per_row,
                   steps,
                   Divider64(chunks_per_row),
                   static_cast<Range*>(runtime.scratch(blocks * sizeof(Range))),
                   source.mask};
  using Sink = Quantize<Format>;
  const Sink sink(job);
  const bool regular = is_regular(source, sink, N, tile_cols, N);
  launch(runtime,
         regular ? measure_spans_kernel<T, true, Sink::kIsSigned>
                 : measure_spans_kernel<T, false, Sink::kIsSigned>,
         blocks, kThreads, grid);
  const int64_t padded_blocks = grid.padding.append(sink, blocks, kThreads);
  launch(runtime, regular ? quantize_spans_kernel<T, true, Sink> : quantize_spans_kernel<T, false, Sink>,
         padded_blocks, kThreads, grid, sink);
}

}  // namespace

bool try_quantize_spans(const Source& source, const Quantization& job, Runtime& runtime) {
  constexpr int kNarrowestSpan = 256;
  if (job.tiling.tile_cols < kNarrowestSpan && job.scales.groups > 1) return false;
  using Formats = List<Fp8Format, Int8Format, Fp8E5M2Format, AsymmetricInt8Format, AsymmetricUInt8Format,
                       Nvfp4GlobalScaleFormat>;
  bool is_done = false;
  select(FloatTypes{}, source.dtype, [&]<class T>(T) {
    const auto run = [&]<class Format>(Format) { quantize_spans<T, Format>(source, job, runtime); };
    is_done = try_select(Formats{}, job.format, run);
  });
  return is_done;
}

}  // namespace quantops::cuda
