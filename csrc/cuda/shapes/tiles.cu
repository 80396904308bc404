// The kernel shape that holds a tile of FP8 weights in a block's registers.
#include "cuda/kernels.h"
#include "cuda/producers.cuh"
#include "cuda/sinks.cuh"
#include "cuda/tuning.h"

namespace quantops::cuda {
namespace {

using Sink = Quantize<Fp8Format>;

// A row of the tile takes a power of two of threads, and a thread's chunks lie one below the other.
struct TileGrid {
  Rows x;
  int64_t cols;
  Bands bands;
  uint32_t per_band;
  Divider32 by_per_band;
  int tile_cols, lanes_log2;
  NextKernel next = NextKernel::anyones();
};

template <class T>
inline constexpr int kChunksPerThread = T::kBits == 16 ? 2 : 4;

// 64 registers are the most that the largest block can have.
template <class T, bool IsRegular>
__global__ void __maxnreg__(T::kBits == 16 && IsRegular ? tuning::kTileRegisters : 64)
    tile_kernel(const __grid_constant__ TileGrid grid, const __grid_constant__ Sink sink) {
  constexpr int N = Load<T>::kQuantizedChunk, kChunks = kChunksPerThread<T>;
  const uint32_t band = grid.by_per_band.divide(blockIdx.x), tile = blockIdx.x - band * grid.per_band;
  const Bands::Span span = grid.bands.span(band);
  const int in_tile = (threadIdx.x & ((1 << grid.lanes_log2) - 1)) * N;
  const int64_t col = int64_t{tile} * grid.tile_cols + in_tile;
  const int count = min(count_before<N>(grid.cols, col), count_before<N>(grid.tile_cols, in_tile));
  const auto place_of = [&](int j) {
    const int row = (threadIdx.x + j * blockDim.x) >> grid.lanes_log2;
    return Place<IsRegular>{span.first_row + row, col, row < span.rows ? count : 0};
  };

  const Group group = {tile, 1, threadIdx.x == 0, false, sink.scales.at(band, tile)};
  compute_now(grid.x.at<T>(place_of(0).row, col), group.scale);
  wait_for_earlier_kernels(grid.next);
  Chunk<T, N> chunks[kChunks];
#pragma unroll
  for (int j = 0; j < kChunks; ++j) chunks[j] = Chunk<T, N>::load(grid.x, place_of(j));
  PackedRange<T, false> packed = {};
  for (const Chunk<T, N>& chunk : chunks) packed.add(chunk);
  const Range range = merge_block<false>(packed.total());
  const Scale scale = sink.scale_of(range);
#pragma unroll
  for (int j = 0; j < kChunks; ++j) sink.write_codes(chunks[j], place_of(j), scale, range);
  sink.write_scale(band, group, scale);
}

template <class T>
bool try_tiles(const Source& source, const Quantization& job, Runtime& runtime) {
  const int64_t tile_cols = group_size_of(source, job),
                tiles = job.tiling.bands(source.rows) * job.scales.groups;
  constexpr int N = Load<T>::kQuantizedChunk;
  const int lanes_log2 = ceil_log2(ceil_div(tile_cols, N));
  if (lanes_log2 > ceil_log2(kMostThreads) || job.tiling.tile_rows > kMostThreads * kChunksPerThread<T>)
    return false;
  const int64_t threads =
      round_up(ceil_div(job.tiling.tile_rows, kChunksPerThread<T>) << lanes_log2, kWarpSize);
  if (threads > kMostThreads || tiles > INT32_MAX) return false;
  const auto per_band = static_cast<uint32_t>(job.scales.groups);
  const TileGrid grid = {source.x,  source.cols,         Bands(job.tiling),
                         per_band,  Divider32(per_band), static_cast<int>(tile_cols),
                         lanes_log2};
  const Sink sink(job);
  const bool regular = is_regular(source, sink, N, tile_cols, N);
  launch(runtime, regular ? tile_kernel<T, true> : tile_kernel<T, false>, tiles, threads, grid, sink);
  return true;
}

}  // namespace

bool try_quantize_tiles(const Source& source, const Quantization& job, Runtime& runtime) {
  constexpr int kNarrowestTile = 16;
  if (job.format != Format::kFp8 || job.tiling.tile_rows == 1 || job.tiling.tile_cols < kNarrowestTile)
    return false;
  bool is_done = false;
  select(FloatTypes{}, source.dtype, [&]<class T>(T) { is_done = try_tiles<T>(source, job, runtime); });
  return is_done;
}

}  // namespace quantops::cuda
