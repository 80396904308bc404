// The kernel shapes for expert buffers with counts. One wave of blocks takes the rows in use in turns, so an
// almost empty buffer costs what its live rows do, however they are spread over the experts.
#pragma once

#include "cuda/primitives/ranges.cuh"
#include "cuda/rowwise/kernels/chunks.cuh"
#include "cuda/rowwise/stages/row_maps/live_rows.cuh"

namespace quantops::cuda {

// A warp's turn is a chunk for each thread.
template <int N, int Registers, class Map, class Producer, class Sink>
__global__ void __launch_bounds__(LiveGrid::kThreads, blocks_with_registers(LiveGrid::kThreads, Registers))
    live_chunk_kernel(NextKernel next, const __grid_constant__ LiveGrid grid,
                      const __grid_constant__ Producer producer, const __grid_constant__ Sink sink,
                      const __grid_constant__ Map map) {
  constexpr int kWarps = LiveGrid::kThreads / kWarpSize;
  const ChunkGrid& chunks = grid.chunks;
  if (serves_scale_tensor(chunks.padding, sink, next)) return;
  wait_for_earlier_kernels(next);
  const LiveRows<kWarpSize> live(map.mask, grid.experts, chunks.slots_per_row);

  // The shuffle tells the compiler that a warp's threads loop together.
  const uint32_t warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
#pragma unroll 1
  for (uint32_t number = blockIdx.x * kWarps + warp; number < live.turns; number += grid.blocks * kWarps) {
    const auto turn = live.find(number);
    const auto [row, in_row] = locate_slot<false>(chunks, turn.first_slot + threadIdx.x % kWarpSize);
    const bool is_skipped = row >= turn.count;
    auto [place, group] =
        slot_in_row<N, true, Sink>(chunks, turn.first_row + min(row, live.batch_rows() - 1), in_row);
    if (__builtin_expect(map.mask.fills, 0)) {
      if (is_skipped && row < live.batch_rows()) sink.template skip<N>(place, group, map.mask);
      if (__all_sync(kFullWarp, is_skipped)) continue;
    }
    if (is_skipped) place.count = 0, group.is_first_lane = false;
    const auto fetched = producer.template fetch<N>(place);
    const float global_scale = sink.global_scale(place.row);
    sink.locate(place, group);
    sink.consume(producer.compute(fetched, place), place, group, global_scale);
  }
}

// A block's turn is a row with one scale, and a chunk of it for each thread.
template <int N, int Registers, class Map, class Producer, class Sink>
__global__ void __maxnreg__(Registers)
    live_row_kernel(NextKernel next, const __grid_constant__ LiveGrid grid,
                    const __grid_constant__ Producer producer, const __grid_constant__ Sink sink,
                    const __grid_constant__ Map map) {
  if (serves_scale_tensor(grid.chunks.padding, sink, next)) return;
  wait_for_earlier_kernels(next);
  const LiveRows<1> live(map.mask, grid.experts, 1);

#pragma unroll 1
  for (uint32_t number = blockIdx.x; number < live.turns; number += grid.blocks) {
    const auto turn = live.find(number);
    const Place<true> place = {turn.first_row + turn.first_slot, threadIdx.x * N,
                               threadIdx.x < grid.chunks.slots_per_row ? N : 0};
    Group whole = {0, 1, threadIdx.x == 0, true};
    if (__builtin_expect(map.mask.fills && turn.first_slot >= turn.count, 0)) {
      sink.template skip<N>(place, whole, map.mask);
      continue;
    }
    const Chunk<typename Producer::Value, N> chunks[] = {
        producer.compute(producer.template fetch<N>(place), place)};
    __syncthreads();  // the last turn's ranges have been read
    const Range range = merge_block<false>(range_of<false>(chunks[0]));
    sink.locate(place, whole);
    sink.consume_measured(chunks, [&](int) { return place; }, whole, range, 1.0f);
  }
}

}  // namespace quantops::cuda
