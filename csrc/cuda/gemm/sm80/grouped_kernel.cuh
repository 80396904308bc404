// The grouped GEMM on the mma.sync mainloop. A CTA takes some slots of one expert, and reads their rows of x
// where they lie.
#pragma once

#include "cuda/gemm/sm80/mainloop.cuh"
#include "cuda/gemm/sorted_slots.h"

namespace quantops::cuda::gemm::sm80 {

struct ExpertRouting {
  DenseRows x;
  Integers expert_indices;
  uint32_t experts;
  Divider32 by_slots_per_row;
  GroupedGemm::Strides strides;
  SortedSlots sorted;  // absent for a few slots
};

// The rows of an M tile, from a list in shared memory.
struct ListedRows {
  static constexpr bool kIsOftenShort = true;
  struct Row {
    const char* x;
    uint32_t slot;
  };

  Row* list;
  uint32_t expert, count;

  __device__ __forceinline__ void set(uint32_t row, uint32_t slot, const ExpertRouting& routing) const {
    list[row] = {routing.x.data + routing.by_slots_per_row.divide(slot) * routing.x.stride, slot};
  }
  __device__ __forceinline__ uint32_t output_row(uint32_t row) const { return list[row].slot; }

  struct Cursor {
    const Row* list;
    uint32_t row, last_row;
    size_t byte;

    __device__ __forceinline__ const char* address() const { return list[min(row, last_row)].x + byte; }
    __device__ __forceinline__ void advance(int rows, size_t bytes = 0) { row += rows, byte += bytes; }
  };

  __device__ __forceinline__ Cursor cursor(uint32_t row, uint32_t byte) const {
    return {list, row, count - 1, byte};
  }
};

// Both of these leave a count of zero if the CTA has nothing to do. The CTA's first warp writes the list.
__device__ __forceinline__ void list_sorted_tile(ListedRows& rows, const ExpertRouting& routing,
                                                 uint32_t m_tile) {
  if (m_tile >= routing.sorted.totals->tiles) return;
  const ExpertTile tile = routing.sorted.tiles[m_tile];
  rows.expert = tile.expert, rows.count = tile.count;
  if (threadIdx.y == 0 && threadIdx.x < tile.count)
    rows.set(threadIdx.x, routing.sorted.slots[tile.first + threadIdx.x], routing);
}

// Every slot has CTAs. An expert's slots are cut into M tiles in their order, and only the CTAs of a tile's
// first slot work.
template <int TileM>
__device__ __forceinline__ void list_from_slot(ListedRows& rows, const ExpertRouting& routing, uint32_t slot,
                                               uint32_t slots) {
  constexpr int kRounds = kMostUnsortedSlots / kWarpSize;
  const uint32_t lane = threadIdx.x % kWarpSize;
  const auto expert_of = [&](uint32_t each) {
    return static_cast<uint32_t>(
        min(static_cast<uint64_t>(routing.expert_indices[each]), uint64_t{routing.experts}));
  };
  const uint32_t expert = expert_of(slot);
  uint32_t experts[kRounds];
  unrolled<kRounds>(
      [&](int i) { experts[i] = i * kWarpSize + lane < slots ? expert_of(i * kWarpSize + lane) : ~0u; });
  uint32_t earlier = 0, later = 0;
  unrolled<kRounds>([&](int i) {
    if (i * kWarpSize >= slots) return;
    const uint32_t each = i * kWarpSize + lane;
    const bool follows = experts[i] == expert && each >= slot;
    const uint32_t followers = __ballot_sync(kFullWarp, follows),
                   row = later + __popc(followers & ((1u << lane) - 1));
    if (follows && row < TileM && threadIdx.y == 0 && threadIdx.x < kWarpSize) rows.set(row, each, routing);
    earlier += __popc(__ballot_sync(kFullWarp, experts[i] == expert && each < slot));
    later += __popc(followers);
  });
  rows.expert = expert == routing.experts ? ExpertTile::kNoExpert : expert;
  rows.count = earlier % TileM == 0 ? min(later, TileM) : 0;
}

template <Tile Id, class Weights>
__global__ void __maxnreg__(shape_of(Id).registers + 8)
    grouped_mma_kernel(NextKernel next, const __grid_constant__ Schedule schedule,
                       const __grid_constant__ ExpertRouting routing, const __grid_constant__ Weights weights,
                       const __grid_constant__ Epilogue<typename Weights::Value> epilogue) {
  constexpr WarpTile kTile = shape_of(Id);
  static_assert(kTile.m * sizeof(ListedRows::Row) <= kRowListBytes);
  extern __shared__ __align__(128) char shared[];
  const uint32_t m_tile = schedule.by_n_tiles.divide(blockIdx.x),
                 n_tile = blockIdx.x - m_tile * schedule.n_tiles;
  wait_for_earlier_kernels(next);
  ListedRows rows = {reinterpret_cast<ListedRows::Row*>(shared), 0, 0};
  if (routing.sorted.tiles != nullptr)
    list_sorted_tile(rows, routing, m_tile);
  else
    list_from_slot<kTile.m>(rows, routing, m_tile, schedule.m);
  if (rows.count == 0) return;
  __syncthreads();

  if (rows.expert != ExpertTile::kNoExpert)
    return run_cta<Id>(shared + kRowListBytes, schedule, rows, n_tile,
                       weights.of_expert(rows.expert, routing.strides), epilogue, [] {});
  const uint32_t n = (n_tile * blockDim.y + threadIdx.y) * kTile.n + threadIdx.x % kTile.n;
  for (uint32_t row = threadIdx.x / kTile.n; row < rows.count && n < schedule.n; row += blockDim.x / kTile.n)
    global_at<uint16_t>(epilogue.output_at(rows.output_row(row), n)) = 0;
}

}  // namespace quantops::cuda::gemm::sm80
