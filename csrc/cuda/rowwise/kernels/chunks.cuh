// The kernel shape for elementwise work and small groups: a flat grid with one chunk for each thread.
#pragma once

#include "cuda/rowwise/kernels/padding.cuh"
#include "cuda/rowwise/stages/producers/producer.cuh"
#include "cuda/rowwise/stages/sinks/sink.cuh"

namespace quantops::cuda {

struct SlotPosition {
  uint32_t row, in_row;
};

template <bool IsStacked>
__device__ __forceinline__ SlotPosition locate_slot(const ChunkGrid& grid, uint32_t slot) {
  constexpr int kLanes = ChunkGrid::kStackLanes;
  const uint32_t in_stacks = IsStacked ? slot / kWarpSize * kLanes + slot % kLanes : slot;
  const uint32_t stack = grid.by_slots_per_row.divide(in_stacks);
  return {IsStacked ? stack * ChunkGrid::kStackRows + slot % kWarpSize / kLanes : stack,
          in_stacks - stack * grid.slots_per_row};
}

template <bool IsAligned>
struct Slot {
  Place<IsAligned> place;
  Group group;
};

template <int N, bool IsAligned, class Sink>
__device__ __forceinline__ Slot<IsAligned> slot_in_row(const ChunkGrid& grid, int64_t row, uint32_t in_row) {
  constexpr int kKnownSize = Sink::kHasGroups ? Sink::kGroupSize : N;
  constexpr int kKnownLanesLog2 = ceil_log2(kKnownSize / N);
  const int lanes_log2 = kKnownSize != 0 ? kKnownLanesLog2 : grid.lanes_log2;
  const int group_size = kKnownSize != 0 ? kKnownSize : grid.group_size;
  const uint32_t index = in_row >> lanes_log2;
  const int in_group = (in_row & ((1 << lanes_log2) - 1)) * N;
  const bool is_last = index == grid.last_group;
  const int remaining =
      IsAligned && kKnownSize != 0 ? N : (is_last ? grid.last_group_size : group_size) - in_group;
  const int64_t col =
      kKnownSize != 0 ? int64_t{in_row} * N : int64_t{index} * static_cast<uint32_t>(group_size) + in_group;
  return {{row, col, count_within<N, IsAligned>(remaining)},
          {index, 1 << lanes_log2, in_group == 0, is_last}};
}

// Whether all of a block's rows are skipped, for blocks of at most 32 rows.
__device__ __forceinline__ bool skips_block(const ChunkGrid& grid, const RowMask& mask, NextKernel next) {
  const uint32_t size = grid.steps * blockDim.x, first_slot = blockIdx.x * size;
  const uint32_t first = grid.by_slots_per_row.divide(first_slot);
  const uint32_t last = grid.by_slots_per_row.divide(min(first_slot + size, grid.slots) - 1);
  wait_for_earlier_kernels(next);
  return last - first < kWarpSize &&
         __all_sync(kFullWarp, mask.skips(grid.first_row + min(first + threadIdx.x % kWarpSize, last)));
}

template <int N, bool IsStacked, bool HasSteps, int Registers, class Map, class Producer, class Sink>
__global__ void __launch_bounds__(ChunkGrid::kMostThreads,
                                  blocks_with_registers(ChunkGrid::kMostThreads, Registers))
    chunk_kernel(NextKernel next, const __grid_constant__ ChunkGrid grid,
                 const __grid_constant__ Producer any_row_producer, const __grid_constant__ Sink any_row_sink,
                 const __grid_constant__ Map map) {
  static_assert(!IsStacked || Sink::kGroupSize <= N * ChunkGrid::kStackLanes);
  if (serves_scale_tensor(grid.padding, any_row_sink, next)) return;
  const int steps = HasSteps ? grid.steps : 1;
  const auto first_row = static_cast<std::conditional_t<Map::kIsAligned, uint32_t, int64_t>>(grid.first_row);
  if constexpr (Map::kSkipsRows) {
    if (__builtin_expect(grid.ignores_skipped, 0) && skips_block(grid, map.mask, next)) return;
  }

#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const uint32_t slot = (blockIdx.x * steps + step) * blockDim.x + threadIdx.x;
    if (!IsStacked && slot >= grid.slots) return;
    const auto [row, in_row] = locate_slot<IsStacked>(grid, slot);
    if (IsStacked && row >= grid.rows) return;
    auto [place, group] = slot_in_row<N, Map::kIsAligned, Sink>(grid, first_row + row, in_row);
    const Producer& producer = Map::in_row(any_row_producer, place.row);
    const Sink& sink = Map::in_row(any_row_sink, place.row);
    const char* inputs = producer.locate(place);
    const char* output = sink.locate(place, group);
    compute_now(inputs, output, Sink::kHasGroups ? group.scale : output);
    wait_for_earlier_kernels(next);
    if constexpr (Map::kSkipsRows) {
      if (__builtin_expect(grid.has_mask, 0)) {
        const bool is_skipped = map.mask.skips(place.row);
        if (is_skipped) sink.template skip<N>(place, group, map.mask);
        // Beside a row that is in use, a skipped one stays for the shuffles, with nothing to do.
        constexpr bool kShuffles = Sink::kHasGroups || UsesWarp<Producer>;
        if (kShuffles ? __all_sync(kFullWarp, is_skipped) : is_skipped) continue;
        if (kShuffles && is_skipped) place.count = 0, group.is_first_lane = false;
      }
    }
    const auto fetched = producer.template fetch<N>(place);
    const float global_scale = sink.global_scale(place.row);
    sink.consume(producer.compute(fetched, place), place, group, global_scale);
  }
}

}  // namespace quantops::cuda
