// How each kernel shape's threads are laid over a job. The planner fills these in, and the kernels read them.
#pragma once

#include <variant>

#include "cuda/rowwise/plan/kernel.h"
#include "quantops/layouts.h"

namespace quantops::cuda {

// Blocks past a grid's own, which clear the padding of a scale tensor, or copy a static scale.
struct PaddingBlocks {
  uint32_t first_block = UINT32_MAX;
  ScalePadding padding;
};

// A slot is a thread's turn at a chunk. A group takes a power of two of slots, of which the last may be idle
// or have a short chunk. Without groups, each chunk counts as one.
struct ChunkGrid {
  static constexpr int kMostThreads = 512;
  static constexpr int64_t kMostSlots = int64_t{1} << 31;
  // Along a row, column-major and swizzled scales lie in many sectors, which is slow to write when scales are
  // as dense as the one-byte ones. A stacked warp takes a few chunks from each of this many rows.
  static constexpr int kStackRows = 8, kStackLanes = kWarpSize / kStackRows;

  int64_t first_row;
  uint32_t rows, slots, slots_per_row;
  Divider32 by_slots_per_row;
  uint32_t last_group;
  int group_size, last_group_size, lanes_log2;
  int steps;
  bool has_mask;
  bool ignores_skipped;  // nothing at all is written for a skipped row
  PaddingBlocks padding;
};

// One wave of blocks, which share out the rows that the counts leave in use.
struct LiveGrid {
  static constexpr int kThreads = 256, kMostExperts = kWarpSize * kWarpSize;

  uint32_t experts, blocks;
  ChunkGrid chunks;
};

// A segment is a row, or a group of one.
struct RowGrid {
  int64_t segments, per_row;
  Divider64 by_per_row;
  int size, last_size;
  bool has_mask;
  // For small groups within a segment.
  int group_lanes_log2, last_group;
  PaddingBlocks padding;
};

// A step is a chunk for each thread of a block. Each of a row's `parts` blocks takes `part_cols` columns.
struct LongRowGrid {
  int64_t cols, steps, part_cols;
  uint32_t parts;
  Divider32 by_parts;
  // Whether earlier launches leave each chunk's sum of squares and each thread's total in scratch, and where.
  bool has_totals;
  int64_t squares, totals;
};

// The rows of a job and then those of its twin. `width` is a head's columns, or its threads for single pairs.
// A run is `steps` evenly spaced heads of one token, which the same threads take in turn.
struct HeadGrid {
  static constexpr int kThreads = 128;

  uint32_t first_twin_block;
  int steps[2];
  int64_t runs[2], runs_per_token[2], width;
  Divider64 by_runs_per_token[2], by_width;
};

// A row of the tile takes a power of two of threads, and a thread's chunks lie one below the other.
struct TileGrid {
  int64_t cols;
  Bands bands;
  uint32_t per_band;
  Divider32 by_per_band;
  int tile_cols, lanes_log2;
};

// A span is a tile that takes several blocks. Its `parts` blocks take its chunks in turns, a step at a time.
struct SpanGrid {
  static constexpr int kThreads = 256, kChunksPerStep = 2;

  int64_t cols, tile_cols;
  Bands bands;
  uint32_t parts, per_band;
  Divider32 by_parts, by_per_band;
  int64_t chunks_per_row, steps;
  Divider64 by_chunks_per_row;
  int64_t ranges;  // their offset in scratch
  PaddingBlocks padding;
};

// A group of `size` columns takes a power of two of threads, a warp at most.
struct WalkGrid {
  static constexpr int kThreads = 128;

  int64_t cols, size, groups, per_row;
  Divider64 by_per_row;
  int lanes_log2;
  SideRows importance;  // if the search is weighted
};

// Ranges in scratch, as [band][slab][entry], where an entry covers `by_entry_cols` columns.
struct Summary {
  int64_t offset = 0;
  int64_t slabs = 0, entries = 0;
  Divider64 by_entry_cols;

  QUANTOPS_INLINE bool is_present() const { return slabs != 0; }
  QUANTOPS_INLINE Range* at(char* scratch, int64_t band, int64_t slab) const {
    return reinterpret_cast<Range*>(scratch + offset) + (band * slabs + slab) * entries;
  }
};

// A block takes a strip of columns and a slab of a band's rows.
struct ColumnGrid {
  static constexpr int kThreads = 256, kRowsPerStep = 4, kBlocksPerSm = 3;

  int64_t cols, tile_cols, slab_rows;
  Bands bands;
  Divider64 by_tile_cols;
  uint32_t strips, slabs;
  Divider32 by_strips, by_slabs;
  int lanes_log2;
  int merged_cols;  // adjacent columns whose ranges the block still has to merge
  Summary summary;
};

// A warp merges the slabs and columns of one tile.
struct MergeGrid {
  static constexpr int kThreads = 256;

  Summary columns, tiles;
  int64_t tile_cols, count;
};

// With a summary, a block takes a slab, in `height` rows of threads. Otherwise a thread takes a whole column.
struct ThinColumnGrid {
  static constexpr int kThreads = 256, kRowsPerStep = 4;

  int64_t cols, bands, band_rows;
  Divider64 by_cols;
  uint32_t slabs;
  Divider32 by_slabs;
  int slab_rows, height;
  Summary summary;
};

// A thread takes a square of one chunk each way, and a block kSide of those each way.
struct TransposeGrid {
  static constexpr int kSide = 16;

  int64_t matrix_rows, cols;
  uint32_t across, down;
  Divider32 by_across, by_down;
};

using AnyGrid = std::variant<ChunkGrid, LiveGrid, RowGrid, LongRowGrid, HeadGrid, TileGrid, SpanGrid,
                             WalkGrid, ColumnGrid, MergeGrid, ThinColumnGrid, TransposeGrid>;

}  // namespace quantops::cuda
