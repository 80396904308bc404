// The kernel shape that holds a segment in registers: for row statistics, and for scales over many values.
//
// A segment's threads are blockDim.x: a power of two up to a warp, with blockDim.y segments in a block, or
// else whole warps. A warp's chunks are adjacent, and its lanes take them in turns. Only with one chunk for
// each thread, or in the narrow kernels, does a segment have less than a warp.
#pragma once

#include "cuda/primitives/ranges.cuh"
#include "cuda/primitives/sums.cuh"
#include "cuda/rowwise/kernels/padding.cuh"
#include "cuda/rowwise/stages/producers/producer.cuh"
#include "cuda/rowwise/stages/sinks/sink.cuh"

namespace quantops::cuda {

// The most bytes that a thread loads before it computes any, measured as the values of tuning.h were.
template <bool IsAligned>
inline constexpr size_t kRowFetchBytes = IsAligned ? 128 : 96;

// `sums[j]` is that of a thread's chunk j.
template <bool IsNarrow, int Chunks>
__device__ __forceinline__ float sum_segment(float (&sums)[Chunks], auto round) {
  if (!IsNarrow && __builtin_expect(blockDim.x > kWarpSize, 1)) return sum_block(sums, round);
  sum_each_over_lanes(sums, IsNarrow || Chunks == 1 ? blockDim.x : kWarpSize);
  return sum_in_order<Chunks>(sums);
}

// With `SharesScale` the segment is one group. Otherwise each chunk goes to the sink by itself.
// With few rows every branch adds to the latency, so the common path has next to none.
template <int N, int Chunks, bool IsNarrow, bool SharesScale, class Map, class Producer, class Sink>
__global__ void __launch_bounds__(kMostThreads)
    row_kernel(NextKernel next, const __grid_constant__ RowGrid grid,
               const __grid_constant__ Producer any_row_producer, const __grid_constant__ Sink any_row_sink,
               const __grid_constant__ Map map) {
  using T = typename Producer::Value;
  constexpr bool kTakesWholeRows = HasRowStatistics<Producer>;
  if (serves_scale_tensor(grid.padding, any_row_sink, next)) return;
  const int64_t wanted = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const bool is_live = wanted < grid.segments;
  int64_t row = is_live ? wanted : 0, index = 0;
  if (!kTakesWholeRows && grid.per_row > 1) {
    const int64_t segment = row;
    row = grid.by_per_row.divide(segment);
    index = segment - row * grid.per_row;
  }
  const bool is_last = kTakesWholeRows || index == grid.per_row - 1;
  int size = !is_live ? 0 : is_last ? grid.last_size : grid.size;
  const int lanes = IsNarrow ? blockDim.x : kWarpSize;
  const int first_chunk =
      IsNarrow ? threadIdx.x : threadIdx.x / kWarpSize * (kWarpSize * Chunks) + threadIdx.x % kWarpSize;
  const int64_t first_col = index * grid.size + first_chunk * N;
  const auto place_of = [&](int j) {
    const int ahead = j * lanes * N;
    return Place<Map::kIsAligned>{row, first_col + ahead,
                                  count_within<N, Map::kIsAligned>(size - first_chunk * N - ahead)};
  };

  const Producer& producer = Map::in_row(any_row_producer, row);
  const Sink& sink = Map::in_row(any_row_sink, row);
  auto first = place_of(0);
  Group whole = {index, 1, is_live && threadIdx.x == 0, is_last};
  const char* output = sink.locate(first, whole);
  compute_now(producer.locate(first), output, kTakesWholeRows ? output : whole.scale);
  wait_for_earlier_kernels(next);
  if constexpr (Map::kSkipsRows) {
    if (__builtin_expect(grid.has_mask, 0)) {
      const bool is_skipped = map.mask.skips(row);
      if (is_skipped) {
#pragma unroll 1
        for (int j = 0; j < Chunks; ++j) {
          sink.template skip<N>(place_of(j), whole, map.mask);
          whole.is_first_lane = false;
        }
        size = 0;
      }
      if (__all_sync(kFullWarp, is_skipped)) return;
    }
  }

  // Where there are registers for it, all the loads are in flight together.
  using Fetched = decltype(producer.template fetch<N>(first));
  constexpr bool kFetchesAll = sizeof(Fetched) * Chunks <= kRowFetchBytes<Map::kIsAligned>;
  Fetched fetched[Chunks];
  const auto fetch = [&](int j) { fetched[j] = producer.template fetch<N>(place_of(j)); };
  if constexpr (kFetchesAll) unrolled<Chunks>(fetch);
  decltype(producer.compute(fetched[0], first)) held[Chunks];
  unrolled<Chunks>([&](int j) {
    if constexpr (!kFetchesAll) fetch(j);
    auto place = place_of(j);
    producer.locate(place);
    held[j] = producer.compute(fetched[j], place);
  });
  const float global_scale = sink.global_scale(row);
  Chunk<T, N> chunks[Chunks];
  if constexpr (HasRowStatistics<Producer>)
    producer.finish(held, chunks, place_of,
                    [](float (&sums)[Chunks], auto round) { return sum_segment<IsNarrow>(sums, round); });
  else
    unrolled<Chunks>([&](int j) { chunks[j] = held[j]; });

  if constexpr (SharesScale) {
    PackedRange<T, Sink::kHasZeroPoint> packed = {};
    unrolled<Chunks>([&](int j) { packed.add(chunks[j]); });
    const Range range = __builtin_expect(blockDim.x > kWarpSize, 1)
                            ? merge_block<Sink::kHasZeroPoint>(packed.total())
                            : merge_lanes<Sink::kHasZeroPoint>(packed.total(), blockDim.x);
    sink.consume_measured(chunks, place_of, whole, range, global_scale);
  } else {
    constexpr int kKnownLanesLog2 = ceil_log2(Sink::kGroupSize / N);
    const int lanes_log2 = Sink::kGroupSize != 0 ? kKnownLanesLog2 : grid.group_lanes_log2;
    unrolled<Chunks>([&](int j) {
      const auto place = place_of(j);
      const int chunk = first_chunk + j * lanes, group_lanes = 1 << lanes_log2;
      Group group = {chunk >> lanes_log2, group_lanes, place.count > 0 && (chunk & (group_lanes - 1)) == 0,
                     chunk >> lanes_log2 == grid.last_group};
      sink.locate(place, group);
      sink.consume(chunks[j], place, group, global_scale);
    });
  }
}

}  // namespace quantops::cuda
