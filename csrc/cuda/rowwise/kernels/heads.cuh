// The kernel shapes that rotate the heads of queries and keys in one launch. The keys take the later blocks.
#pragma once

#include "cuda/rowwise/kernels/rows.cuh"
#include "cuda/rowwise/stages/transforms/rope.cuh"

namespace quantops::cuda {

template <class Producer, class Sink>
struct HeadStages {
  struct {
    Producer producer;
    Sink sink;
  } of[2];
};

// Of the `2 * lanes` chunks of a head, the first `2 * units` are rotated. Each of the first `units` lanes
// takes one from each half of those, and the other lanes share out the rest.
struct HeadLayout {
  int lanes, units;

  __device__ __forceinline__ int chunk_of(int lane, int j) const {
    return lane < units ? lane + j * units : lane + (j == 0 ? units : lanes);
  }

  // Gives lane l the sums of chunks l and l + lanes, as a norm alone would have them.
  __device__ __forceinline__ void sort(float (&sums)[2]) const {
    if (units == lanes) return;
    const float first = sums[0], second = sums[1];
    unrolled<2>([&](int j) {
      const int chunk = threadIdx.x + j * lanes;
      const int lane = chunk < units ? chunk : chunk < units + lanes ? chunk - units : chunk - lanes;
      const float from_first = __shfl_sync(kFullWarp, first, lane, lanes),
                  from_second = __shfl_sync(kFullWarp, second, lane, lanes);
      sums[j] = chunk < units || (chunk >= 2 * units && chunk < units + lanes) ? from_first : from_second;
    });
  }
};

// A head takes blockDim.x lanes of a warp, with two aligned chunks each. With fewer registers it spills.
template <class Map, class Producer, class Transform, class Sink>
__global__ void __launch_bounds__(HeadGrid::kThreads, blocks_with_registers(HeadGrid::kThreads, 72))
    head_kernel(NextKernel next, const __grid_constant__ HeadGrid grid,
                const __grid_constant__ Transform rope,
                const __grid_constant__ HeadStages<Producer, Sink> stages) {
  constexpr int N = Transform::N;
  const int side = blockIdx.x >= grid.first_twin_block;
  const uint32_t wanted = (blockIdx.x - side * grid.first_twin_block) * blockDim.y + threadIdx.y;
  const bool is_live = wanted < grid.runs[side];
  const uint32_t run = is_live ? wanted : 0;
  const auto token = static_cast<uint32_t>(grid.by_runs_per_token[side].divide(run));
  const auto spacing = static_cast<uint32_t>(grid.runs_per_token[side]);
  uint32_t row = run + token * spacing * (grid.steps[side] - 1);
  const HeadLayout layout = {static_cast<int>(blockDim.x), static_cast<int>(rope.given.pairs) / N};
  const auto place_of = [&](int j) {
    const int col = layout.chunk_of(threadIdx.x, j) * N;
    return Place<true>{row, col, is_live && col < static_cast<int>(grid.width) ? N : 0};
  };

  const Producer& producer = Map::in_row(stages.of[side].producer, BatchOf{row});
  const Sink& sink = Map::in_row(stages.of[side].sink, BatchOf{row});
  const char* position = rope.given.positions.rows.at(token);
  auto first = place_of(0);
  Group none = {};
  compute_now(producer.locate(first), sink.locate(first, none), position, rope.given.cos.rows.data,
              rope.given.sin.rows.data);
  wait_for_earlier_kernels(next);

  Chunk<typename Producer::Value, N> fetched[2], chunks[2];
  unrolled<2>([&](int j) { fetched[j] = producer.template fetch<N>(place_of(j)); });
  const auto angles = rope.fetch(rope.given.table_row(token, position), threadIdx.x);
#pragma unroll 1
  for (int left = grid.steps[side]; left > 0; --left, row += spacing) {
    unrolled<2>([&](int j) {
      chunks[j] = producer.compute(fetched[j], place_of(j));
      auto following = place_of(j);
      following.row = row + spacing;
      if (left > 1) fetched[j] = producer.template fetch<N>(following);
    });
    if constexpr (HasRowStatistics<Producer>) {
      producer.finish(chunks, chunks, place_of, [&](float (&sums)[2], auto round) {
        layout.sort(sums);
        return sum_segment<true>(sums, round);
      });
    }
    if (static_cast<int>(threadIdx.x) < layout.units) rope.apply(chunks, angles);
    unrolled<2>([&](int j) { sink.consume(chunks[j], place_of(j), none, 1.0f); });
  }
}

// For any other heads: a thread rotates one pair, or copies one column.
template <class Producer, class Sink>
__global__ void __launch_bounds__(HeadGrid::kThreads)
    pair_kernel(NextKernel next, const __grid_constant__ HeadGrid grid,
                const __grid_constant__ transforms::Rope rope,
                const __grid_constant__ HeadStages<Producer, Sink> stages) {
  using T = typename Producer::Value;
  constexpr int N = kPerWord<T>;
  const int side = blockIdx.x >= grid.first_twin_block;
  const int64_t thread =
      int64_t{blockIdx.x - side * grid.first_twin_block} * HeadGrid::kThreads + threadIdx.x;
  const int64_t row = grid.by_width.divide(thread), index = thread - row * grid.width;
  wait_for_earlier_kernels(next);
  if (row >= grid.runs[side]) return;
  const auto& [producer, sink] = stages.of[side];
  const auto at = [&](int64_t col) { return Place<false>{row, col, 1}; };
  if (index >= rope.pairs) {
    const auto place = at(index + rope.pairs);
    return sink.consume(producer.template fetch<N>(place), place, {}, 1.0f);
  }
  const auto first = at(rope.is_interleaved ? 2 * index : index),
             second = at(first.col + (rope.is_interleaved ? 1 : rope.pairs));
  Floats<N> a = producer.template fetch<N>(first).widen(), b = producer.template fetch<N>(second).widen();
  const int64_t token = grid.by_runs_per_token[side].divide(row),
                table_row = rope.table_row(token, rope.positions.rows.at(token));
  const auto angle = [&](const Broadcast& table) {
    if (table_row < 0) return from_bits(kNanBits);
    return load_columns<List<T, F32>, 2>(table.dtype, table.rows.at(table_row), at(index)).at[0];
  };
  rope.rotate(a.at[0], b.at[0], angle(rope.cos), angle(rope.sin));
  sink.consume(Chunk<T, N>::narrow(a), first, {}, 1.0f);
  sink.consume(Chunk<T, N>::narrow(b), second, {}, 1.0f);
}

}  // namespace quantops::cuda
