// The ranges of columns, which a first launch leaves in scratch.
#pragma once

#include "cuda/primitives/ranges.cuh"
#include "cuda/rowwise/plan/grids.h"

namespace quantops::cuda {

__device__ __forceinline__ Range read_summary(const Summary& summary, char* scratch, int64_t band,
                                              int64_t col) {
  const Range* ranges = summary.at(scratch, band, 0) + summary.by_entry_cols.divide(col);
  Range range;
#pragma unroll 8
  for (int slab = 0; slab < static_cast<int>(summary.slabs); ++slab)
    range.merge(ranges[slab * summary.entries]);
  return range;
}

// For more slabs or columns than each thread of the next launch should read. A lane has `Loads` in flight.
template <int Loads>
__global__ void __launch_bounds__(MergeGrid::kThreads)
    merge_columns_kernel(NextKernel next, MergeGrid grid, char* scratch) {
  const int64_t tile = (int64_t{blockIdx.x} * MergeGrid::kThreads + threadIdx.x) / kWarpSize;
  wait_for_earlier_kernels(next);
  if (tile >= grid.count) return;
  const int64_t band = tile / grid.tiles.entries, first_col = tile % grid.tiles.entries * grid.tile_cols;
  const int64_t width = at_most(grid.tile_cols, grid.columns.entries - first_col);
  Range range;
  for (int64_t first = threadIdx.x % kWarpSize; first < grid.columns.slabs * width;
       first += Loads * kWarpSize) {
    Range loaded[Loads];
    unrolled<Loads>([&](int j) {
      const int64_t i = first + j * kWarpSize;
      if (i < grid.columns.slabs * width)
        loaded[j] = grid.columns.at(scratch, band, i / width)[first_col + i % width];
    });
    for (const Range& each : loaded) range.merge(each);
  }
  range = merge_warp<true>(range);
  if (threadIdx.x % kWarpSize == 0) grid.tiles.at(scratch, 0, 0)[tile] = range;
}

}  // namespace quantops::cuda
