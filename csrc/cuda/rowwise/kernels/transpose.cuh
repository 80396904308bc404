// The kernel shape that copies matrices from column-major to row-major order. A thread turns a square of
// values over in its registers, so no shared memory is needed.
#pragma once

#include "cuda/primitives/chunk.cuh"
#include "cuda/rowwise/plan/grids.h"

namespace quantops::cuda {

template <int N, class Map, class T>
__global__ void __launch_bounds__(TransposeGrid::kSide* TransposeGrid::kSide)
    transpose_kernel(NextKernel next, const __grid_constant__ TransposeGrid grid,
                     const __grid_constant__ typename Map::Rows columns,
                     const __grid_constant__ typename Map::Rows output) {
  // Backwards, so that the kernel after it starts on what is still in the L2 cache.
  const uint32_t block = gridDim.x - 1 - blockIdx.x;
  const uint32_t band = grid.by_across.divide(block), matrix = grid.by_down.divide(band);
  // A warp reads four chunks of a column at a time, and writes eight of a row.
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int64_t row =
      (int64_t{band - matrix * grid.down} * TransposeGrid::kSide + warp % 4 * 4 + lane % 4) * N;
  const int64_t col =
      (int64_t{block - band * grid.across} * TransposeGrid::kSide + warp / 4 * 8 + lane / 4) * N;
  const int rows = count_before<N>(grid.matrix_rows, row), cols = count_before<N>(grid.cols, col);
  wait_for_earlier_kernels(next);
  if (rows == 0 || cols == 0) return;

  Chunk<T, N> loaded[N];
  unrolled<N>([&](int j) {
    const int count = Map::kIsAligned ? N : j < cols ? rows : 0;
    loaded[j] = Chunk<T, N>::load(columns, Place<Map::kIsAligned>{matrix * grid.cols + col + j, row, count});
  });
  unrolled<N>([&](int i) {
    Chunk<T, N> turned = {};
    unrolled<N>([&](int j) { turned.set_code(j, loaded[j].code(i)); });
    const int count = Map::kIsAligned ? N : i < rows ? cols : 0;
    turned.store(output, Place<Map::kIsAligned>{matrix * grid.matrix_rows + row + i, col, count});
  });
}

}  // namespace quantops::cuda
