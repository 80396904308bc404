// The kernel shape that holds a tile of FP8 weights in a block's registers.
#pragma once

#include "cuda/rowwise/plan/grids.h"
#include "cuda/rowwise/stages/sinks/quantize.cuh"

namespace quantops::cuda {

// 64 registers are the most that the largest block can have. Aligned 16-bit tiles are faster with 48, which
// keep more of them in flight.
template <int N, int Chunks, class Map, class T, class Sink>
__global__ void __maxnreg__(T::kBits == 16 && Map::kIsAligned ? 48 : 64)
    tile_kernel(NextKernel next, const __grid_constant__ TileGrid grid,
                const __grid_constant__ typename Map::Rows x, const __grid_constant__ Sink sink) {
  const uint32_t band = grid.by_per_band.divide(blockIdx.x), tile = blockIdx.x - band * grid.per_band;
  const Bands::Extent extent = grid.bands.rows_of(band);
  const int in_tile = (threadIdx.x & ((1 << grid.lanes_log2) - 1)) * N;
  const int64_t col = int64_t{tile} * grid.tile_cols + in_tile;
  const int count = min(count_before<N>(grid.cols, col), count_before<N>(grid.tile_cols, in_tile));
  const auto place_of = [&](int j) {
    const int row = (threadIdx.x + j * blockDim.x) >> grid.lanes_log2;
    return Place<Map::kIsAligned>{extent.first_row + row, col, row < extent.rows ? count : 0};
  };

  const Group group = {tile, 1, threadIdx.x == 0, false, sink.writer.locate(band, tile)};
  compute_now(x.template at<T>(place_of(0).row, col), group.scale);
  wait_for_earlier_kernels(next);
  Chunk<T, N> chunks[Chunks];
#pragma unroll
  for (int j = 0; j < Chunks; ++j) chunks[j] = Chunk<T, N>::load(x, place_of(j));
  PackedRange<T, false> packed = {};
  for (const Chunk<T, N>& chunk : chunks) packed.add(chunk);
  const Range range = merge_block<false>(packed.total());
  const Scale scale = sink.scale_of(range);
#pragma unroll
  for (int j = 0; j < Chunks; ++j) sink.write_codes(chunks[j], place_of(j), scale, range);
  sink.write_scale(band, group, scale);
}

}  // namespace quantops::cuda
