// How the chunk kernels' threads are laid over a source.
#pragma once

#include "cuda/shapes/padding.cuh"
#include "cuda/tuning.h"

namespace quantops::cuda {

// Along a row, column-major and swizzled scales lie in many sectors, which is slow to write when scales
// are as dense as the one-byte ones. A stacked warp takes a few chunks from each of a stack of rows.
enum class Walk { kIrregular, kRegular, kStacked };

inline constexpr int kStackLanes = kWarpSize / tuning::kStackRows;
inline constexpr int kMostChunkThreads = 512;
static_assert(tuning::kEvenLoadUpTo <= 2 * kMostChunkThreads);

// Stacked kernels take no mask, and a launch must hold several stacks.
inline bool suits_stacking(const Source& source) {
  return !source.mask.is_present() && source.rows >= tuning::kFewestRowsToStack && source.cols <= 1 << 28;
}

// A slot is a thread's turn at a chunk. A group takes a power of two of slots, of which the last may be idle
// or have a short chunk. Without groups, each chunk counts as one.
struct ChunkGrid {
  int64_t first_row = 0;
  uint32_t rows = 0, slots = 0, slots_per_row;
  Divider32 by_slots_per_row;
  uint32_t last_group;
  int group_size, last_group_size, lanes_log2;
  int steps = 1;
  bool is_about_one_wave = false;
  NextKernel next = {};
  bool has_mask;
  bool ignores_skipped;  // nothing at all is written for a skipped row
  PaddingBlocks padding;

  ChunkGrid(const Source& source, int chunk, int64_t group_size);

  struct Kernel {
    Walk walk;
    bool has_steps, quantizes;
    int threads;  // in a block of a large grid
  };

  // Indices within a launch are 32 bits wide, so the largest sources take several. This moves on to the rows
  // of the next, and returns the threads for each of its blocks, or 0 if no row is left.
  int advance(int64_t all_rows, Kernel kernel, const Runtime& runtime);

  struct Position {
    uint32_t row, in_row;
  };

  template <Walk Kind>
  __device__ __forceinline__ Position locate(uint32_t slot) const {
    constexpr bool kIsStacked = Kind == Walk::kStacked;
    const uint32_t in_stacks = kIsStacked ? slot / kWarpSize * kStackLanes + slot % kStackLanes : slot;
    const uint32_t stack = by_slots_per_row.divide(in_stacks);
    return {kIsStacked ? stack * tuning::kStackRows + slot % kWarpSize / kStackLanes : stack,
            in_stacks - stack * slots_per_row};
  }

  // Whether all of a block's rows are skipped, for blocks of at most 32 rows.
  __device__ __forceinline__ bool skips_block(const RowMask& mask) const {
    const uint32_t size = steps * blockDim.x, first_slot = blockIdx.x * size;
    const uint32_t first = by_slots_per_row.divide(first_slot);
    const uint32_t last = by_slots_per_row.divide(min(first_slot + size, slots) - 1);
    wait_for_earlier_kernels(next);
    return last - first < kWarpSize &&
           __all_sync(kFullWarp, mask.skips(first_row + min(first + threadIdx.x % kWarpSize, last)));
  }
};

}  // namespace quantops::cuda
