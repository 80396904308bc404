// The slots of a grouped GEMM, sorted by expert and cut into M tiles. It lies in scratch memory, and the host
// never reads it. The slots that name no expert come last.
#pragma once

#include <cstdint>

namespace quantops::cuda::gemm {

struct alignas(16) ExpertTile {
  static constexpr uint32_t kNoExpert = ~0u;

  uint32_t expert;
  uint32_t first, count;  // of the sorted slots
  uint32_t padding = 0;   // a tile is read as one vector
};

struct SortedSlots {
  struct alignas(16) Totals {
    uint32_t live_slots, live_tiles;  // those with an expert
    uint32_t tiles;
  };

  Totals* totals = nullptr;
  ExpertTile* tiles = nullptr;
  uint32_t* slots = nullptr;
};

}  // namespace quantops::cuda::gemm
