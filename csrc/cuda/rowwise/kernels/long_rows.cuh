// The kernel shape for row statistics over more values than a block holds, which reads them again for each.
//
// Thread t of a row adds up the squares of chunks t, t + 1024 and so on, in order. With many rows, a block
// does all of that. With few, two launches do it first for the whole GPU to take part, with the same sums.
#pragma once

#include "cuda/primitives/sums.cuh"
#include "cuda/rowwise/plan/grids.h"
#include "cuda/rowwise/stages/sinks/sink.cuh"

namespace quantops::cuda {

template <int N, bool IsAligned>
class RowPart {
 public:
  explicit __device__ __forceinline__ RowPart(const LongRowGrid& grid)
      : row(grid.by_parts.divide(blockIdx.x)) {
    first_ = (blockIdx.x - row * grid.parts) * grid.part_cols;
    end_ = at_most(first_ + grid.part_cols, grid.cols);
  }

  // Every thread takes every step, with an empty chunk if need be.
  __device__ __forceinline__ void for_each_chunk(auto body) const {
    for (int64_t start = first_; start < end_; start += kMostThreads * N) {
      const int64_t col = start + threadIdx.x * N;
      body(Place<IsAligned>{row, col, count_before<N>(end_, col)});
    }
  }

  const int64_t row;

 private:
  int64_t first_, end_;
};

template <int N, class Map, class Producer>
__global__ void __launch_bounds__(kMostThreads,
                                  blocks_with_registers(kMostThreads, Map::kIsAligned ? 32 : 64))
    square_long_rows_kernel(NextKernel next, const __grid_constant__ LongRowGrid grid,
                            const __grid_constant__ Producer any_row_producer, char* scratch) {
  const RowPart<N, Map::kIsAligned> part(grid);
  const Producer& producer = Map::in_row(any_row_producer, part.row);
  float* squares = reinterpret_cast<float*>(scratch + grid.squares) + part.row * grid.steps * kMostThreads;
  wait_for_earlier_kernels(next);
  part.for_each_chunk([&](auto place) {
    squares[place.col / N] = sum_of_squares(producer.compute(producer.template fetch<N>(place), place));
  });
}

// A thread has many loads in flight, since it has few others beside it.
template <int Loads>
__global__ void __launch_bounds__(kWarpSize)
    add_long_row_squares_kernel(NextKernel next, const __grid_constant__ LongRowGrid grid, char* scratch) {
  const int64_t index = blockIdx.x * kWarpSize + threadIdx.x;
  const float* squares = reinterpret_cast<float*>(scratch + grid.squares) +
                         index / kMostThreads * grid.steps * kMostThreads + index % kMostThreads;
  wait_for_earlier_kernels(next);
  double total = 0;
  for (int64_t first = 0; first < grid.steps; first += Loads) {
    float loaded[Loads];
    unrolled<Loads>(
        [&](int j) { loaded[j] = first + j < grid.steps ? squares[(first + j) * kMostThreads] : 0.0f; });
    unrolled<Loads>([&](int j) { total += loaded[j]; });
  }
  reinterpret_cast<float*>(scratch + grid.totals)[index] = static_cast<float>(total);
}

// In one launch, each thread reads back only what it wrote.
template <int N, class Map, class Producer, class Sink>
__global__ void __launch_bounds__(kMostThreads,
                                  blocks_with_registers(kMostThreads, Map::kIsAligned ? 32 : 64))
    long_row_kernel(NextKernel next, const __grid_constant__ LongRowGrid grid,
                    const __grid_constant__ Producer any_row_producer,
                    const __grid_constant__ Sink any_row_sink, const char* scratch) {
  const RowPart<N, Map::kIsAligned> part(grid);
  const Producer& producer = Map::in_row(any_row_producer, part.row);
  const Sink& sink = Map::in_row(any_row_sink, part.row);
  wait_for_earlier_kernels(next);
  const auto computed = [&](auto place) {
    return producer.compute(producer.template fetch<N>(place), place);
  };
  const auto total_of = [&](auto term) {
    double total = 0;
    part.for_each_chunk([&](auto place) { total += term(place); });
    return static_cast<float>(total);
  };
  float mean = 0, sums[1];
  bool is_centered = false;
  if constexpr (requires { producer.centers(); }) {
    is_centered = producer.centers();
    if (is_centered) {
      sums[0] = total_of([&](auto place) { return sum_of_values(computed(place)); });
      mean = producer.mean_of(sum_block(sums, Round<0>{}));
      sums[0] =
          total_of([&](auto place) { return sum_of_squares(producer.template reload<N>(place, mean)); });
    }
  }
  if (grid.has_totals)
    sums[0] = reinterpret_cast<const float*>(scratch + grid.totals)[part.row * kMostThreads + threadIdx.x];
  else if (!is_centered)
    sums[0] = total_of([&](auto place) { return sum_of_squares(computed(place)); });
  const float squares = sum_block(sums, Round<1>{});
  part.for_each_chunk([&](auto place) {
    sink.consume(producer.template reload_and_finish<N>(place, mean, squares), place, {}, 1.0f);
  });
}

}  // namespace quantops::cuda
