// Sorts the slots by expert. Every CTA counts all of them, so that none waits for another, and then places
// its own share. The order within an expert depends on timing, but no result depends on it: each row's sum is
// made in one piece, wherever in a tile the row lies.
#pragma once

#include "cuda/gemm/sorted_slots.h"
#include "cuda/primitives/chunk.cuh"

namespace quantops::cuda::gemm::grouped {

// The sum of the values of the threads before this one.
__device__ __forceinline__ uint64_t exclusive_sum(uint64_t value) {
  __shared__ uint64_t warp_totals[kMostThreads / kWarpSize];
  const uint32_t lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const auto inclusive_sum = [lane](uint64_t sum) {
    for (uint32_t distance = 1; distance < kWarpSize; distance *= 2) {
      const uint64_t before = __shfl_up_sync(kFullWarp, sum, distance);
      if (lane >= distance) sum += before;
    }
    return sum;
  };
  const uint64_t in_warp = inclusive_sum(value);
  if (lane == kWarpSize - 1) warp_totals[warp] = in_warp;
  __syncthreads();
  return __shfl_sync(kFullWarp, inclusive_sum(warp_totals[lane]) - warp_totals[lane], warp) + in_warp - value;
}

// The last counter is that of the slots that name no expert.
__global__ void __launch_bounds__(kMostThreads, 1)
    sort_kernel(NextKernel next, Integers expert_indices, uint32_t slots, uint32_t share, uint32_t experts,
                uint32_t tile_m, SortedSlots sorted) {
  constexpr int kLoadsAtOnce = 8;
  // Each expert's slots before this CTA's share, and its other ones. The first then become its next position.
  extern __shared__ uint32_t counters[];
  uint32_t *const earlier = counters, *const others = counters + experts + 1;
  const uint32_t first_own = blockIdx.x * share, end_own = min(first_own + share, slots);
  const auto for_each_slot = [&](uint32_t begin, uint32_t end, auto visit) {
    for (uint32_t first = begin + threadIdx.x; first < end; first += kLoadsAtOnce * kMostThreads) {
      uint64_t indices[kLoadsAtOnce];
      unrolled<kLoadsAtOnce>(
          [&](int i) { indices[i] = expert_indices[min(first + i * kMostThreads, end - 1)]; });
      unrolled<kLoadsAtOnce>([&](int i) {
        if (first + i * kMostThreads < end)
          visit(first + i * kMostThreads, static_cast<uint32_t>(min(indices[i], uint64_t{experts})));
      });
    }
  };
  for (uint32_t expert = threadIdx.x; expert <= experts; expert += kMostThreads)
    earlier[expert] = others[expert] = 0;
  __syncthreads();
  wait_for_earlier_kernels(next);
  for_each_slot(0, slots, [&](uint32_t slot, uint32_t expert) {
    atomicAdd((slot < first_own ? earlier : others) + expert, 1);
  });
  __syncthreads();

  // A thread takes a few adjacent experts. One sum counts both tiles and slots.
  const uint32_t each = experts / kMostThreads + 1, begin = threadIdx.x * each,
                 end = min(begin + each, experts + 1);
  const auto count_of = [&](uint32_t expert) { return earlier[expert] + others[expert]; };
  uint64_t own = 0;
  for (uint32_t expert = begin; expert < end; ++expert)
    own += uint64_t{(count_of(expert) + tile_m - 1) / tile_m} << 32 | count_of(expert);
  const uint64_t before = exclusive_sum(own);
  uint32_t tile = before >> 32, position = static_cast<uint32_t>(before);
  for (uint32_t expert = begin; expert < end; ++expert) {
    const uint32_t count = count_of(expert), first_tile = tile;
    earlier[expert] += position;
    if (blockIdx.x == 0) {
      for (uint32_t done = 0; done < count; done += tile_m)
        sorted.tiles[tile++] = {expert < experts ? expert : ExpertTile::kNoExpert, position + done,
                                min(count - done, tile_m)};
      if (expert == experts) *sorted.totals = {position, first_tile, tile};
    }
    position += count;
  }
  __syncthreads();
  for_each_slot(first_own, end_own,
                [&](uint32_t slot, uint32_t expert) { sorted.slots[atomicAdd(earlier + expert, 1)] = slot; });
}

}  // namespace quantops::cuda::gemm::grouped
