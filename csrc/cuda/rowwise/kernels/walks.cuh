// The general kernel shape for INT4, which takes groups of any length under either rule. A group's lanes, a
// warp at most, take its chunks in turns. They walk over it to measure it, to try scales, and to quantize.
#pragma once

#include "cuda/primitives/sums.cuh"
#include "cuda/rowwise/plan/grids.h"
#include "cuda/rowwise/stages/sinks/quantize.cuh"
#include "cuda/rowwise/stages/sinks/weights.cuh"
#include "quantops/int4_search.h"

namespace quantops::cuda {

// `walk(body)` calls body(chunk, place) on a lane's chunks of the group, and `weights_at(place)` gives their
// weights. The whole warp calls this.
template <class T, class Walk, class WeightsAt>
__device__ __forceinline__ Scale search_int4_scale(Walk walk, WeightsAt weights_at, int lanes, Range range) {
  static_assert(Int4Search::kSums == kWarpSize);
  constexpr int kCount = Int4Search::kCandidates;
  const float unit = Int4Search::unit(range, T::kId);
  Int4Candidate candidates[kCount];
  unrolled<kCount>(
      [&](int j) { candidates[j] = Int4Candidate::of(Int4Search::scale(j, range, T::kId).value * unit); });

  float errors[kCount] = {};
  walk([&](const Chunk<T, kSearchRun>& chunk, Place<false> place) {
    const Floats<kSearchRun> weights = weights_at(place);
    Floats<kSearchRun> values = chunk.widen();
    for (float& value : values.at) value *= unit;
    unrolled<kCount>([&](int j) {
      float run = 0;
      for (int i = 0; i < kSearchRun; ++i) run = candidates[j].add_error(run, values.at[i], weights.at[i]);
      errors[j] += run;
    });
  });
  sum_each_over_lanes(errors, lanes);

  int best = 0;
  float least = errors[0];
  unrolled<kCount>([&](int j) {
    if (errors[j] < least) least = errors[j], best = j;
  });
  return Int4Search::scale(best, range, T::kId);
}

template <int N, class Map, class T, class Sink>
__global__ void __launch_bounds__(WalkGrid::kThreads)
    walk_kernel(NextKernel next, const __grid_constant__ WalkGrid grid,
                const __grid_constant__ typename Map::Rows any_row_x,
                const __grid_constant__ Sink any_row_sink, const __grid_constant__ Map map) {
  static_assert(!Map::kIsAligned && Sink::Format::kId == Format::kInt4);
  const int lanes = 1 << grid.lanes_log2, lane = threadIdx.x & (lanes - 1);
  const int64_t wanted = (int64_t{blockIdx.x} * WalkGrid::kThreads + threadIdx.x) >> grid.lanes_log2;
  const bool is_live = wanted < grid.groups;
  const int64_t number = is_live ? wanted : 0, row = grid.by_per_row.divide(number);
  const int64_t index = number - row * grid.per_row, begin = index * grid.size;
  int64_t end = is_live ? at_most(begin + grid.size, grid.cols) : begin;
  const auto for_each_place = [&](auto body) {
#pragma unroll 1
    for (int64_t col = begin + lane * N; col < end; col += lanes * N)
      body(Place<false>{row, col, count_before<N>(end, col)});
  };
  const typename Map::Rows& x = Map::in_row(any_row_x, row);
  const Sink& sink = Map::in_row(any_row_sink, row);
  Group group = {index, lanes, is_live && lane == 0, index == grid.per_row - 1,
                 sink.writer.locate(row, index)};

  wait_for_earlier_kernels(next);
  // Lanes with no group, or a skipped one, stay for the shuffles.
  if (map.mask.skips(row)) {
    sink.template skip<N>(Place<false>{row, begin, 0}, group, map.mask);
    group.is_first_lane = false;
    for_each_place([&](Place<false> place) { sink.template skip<N>(place, group, map.mask); });
    end = begin;
  }
  const auto walk = [&](auto body) {
    for_each_place([&](Place<false> place) { body(Chunk<T, N>::load(x, place), place); });
  };

  PackedRange<T, false> packed = {};
  walk([&](const Chunk<T, N>& chunk, Place<false>) { packed.add(chunk); });
  const Range range = merge_lanes<false>(packed.total(), lanes);
  Scale scale;
  if (sink.choice.options.search == Search::kNone) {
    scale = sink.scale_of(range);
  } else if (grid.importance.data == nullptr) {
    const auto ones = [&](Place<false> place) { return EqualWeights().of_group<N>(place, lanes); };
    scale = search_int4_scale<T>(walk, ones, lanes, range);
  } else {
    const GivenWeights given(grid.importance);
    uint32_t rank = 0;
    for_each_place([&](Place<false> place) { rank = max(rank, given.largest_rank(given.load<N>(place))); });
    const Importance importance = given.over_lanes(rank, lanes);
    const auto weights = [&](Place<false> place) { return given.relative(given.load<N>(place), importance); };
    scale = search_int4_scale<T>(walk, weights, lanes, range);
  }
  sink.write_scale(row, group, scale);
  walk([&](const Chunk<T, N>& chunk, Place<false> place) { sink.write_codes(chunk, place, scale, range); });
}

}  // namespace quantops::cuda
