// Plans the kernels for scales that run down columns.
#include <bit>

#include "cuda/rowwise/plan/planner.h"
#include "cuda/rowwise/plan/tuning.h"

namespace quantops::cuda {
namespace {

constexpr int64_t kMostSlabsReadByAThread = 32;
constexpr int64_t kMostSlabRows = 1 << 30;  // kernels count them in 32 bits

Summary reserve_summary(Planner& planner, int64_t bands, int64_t slabs, int64_t entries, int64_t entry_cols) {
  return {planner.reserve_scratch(bands * slabs * entries * sizeof(Range)), slabs, entries,
          Divider64(entry_cols)};
}

// Leaves one range for each tile.
Summary merge(Planner& planner, const sinks::Quantize& sink, const Summary& columns) {
  const int64_t bands = sink.tiling.bands(planner.job.rows), tile_cols = sink.tiling.tile_cols;
  const MergeGrid grid = {columns, reserve_summary(planner, bands, 1, sink.scales.groups, tile_cols),
                          tile_cols, bands * sink.scales.groups};
  planner.add(Planner::helper(Shape::kMergeColumns, SinkKind::kRanges),
              ceil_div(grid.count, MergeGrid::kThreads / kWarpSize), MergeGrid::kThreads, 1, grid);
  return grid.tiles;
}

SinkId ranges_for(const sinks::Quantize& sink) {
  return {SinkKind::kRanges, spec_of(sink.format).has_zero_point};
}

}  // namespace

bool plan_thin_columns(Planner& planner, const sinks::Quantize& sink) {
  constexpr int kThreads = ThinColumnGrid::kThreads;
  const int64_t cols = planner.job.cols, band_rows = sink.tiling.tile_rows,
                bands = sink.tiling.bands(planner.job.rows);
  if (sink.tiling.tile_cols != 1 || band_rows != sink.tiling.batch_rows) return false;
  const bool is_narrow = cols <= tuning::kWidestThinBand, is_tall = band_rows > tuning::kOneLaunchColumnRows;
  const bool is_short = band_rows <= tuning::kTallestThinBand || (is_narrow && !is_tall);
  if (is_short ? bands * cols < tuning::kFewestThinColumns : !is_narrow) return false;
  const auto choice = planner.find(Shape::kThinColumns, {SinkKind::kSegments, sink.format});
  if (!choice) return false;

  ThinColumnGrid grid = {};
  grid.cols = cols;
  grid.band_rows = band_rows;
  grid.height = is_short ? 1 : static_cast<int>(kThreads / cols);
  const int64_t most_slabs =
      is_short ? 1 : at_least<int64_t>(planner.multiprocessors * tuning::kThinBlocksPerSm / bands, 1);
  const int64_t slab_rows = at_most(ceil_div(band_rows, most_slabs), kMostSlabRows);
  grid.slab_rows = static_cast<int>(round_up(slab_rows, grid.height * ThinColumnGrid::kRowsPerStep));
  grid.slabs = static_cast<uint32_t>(ceil_div(band_rows, grid.slab_rows));
  grid.bands = bands;
  grid.by_cols = Divider64(cols);
  grid.by_slabs = Divider32(grid.slabs);
  const int64_t blocks = is_short ? ceil_div(bands * cols, kThreads) : bands * grid.slabs;
  if (!is_short) {
    grid.summary = reserve_summary(planner, bands, grid.slabs, cols, 1);
    planner.add(planner.find(Shape::kMeasureThinColumns, ranges_for(sink)).value(), blocks, kThreads, 1, grid,
                false);
    if (grid.slabs > kMostSlabsReadByAThread) grid.summary = merge(planner, sink, grid.summary);
  }
  planner.add(*choice, blocks, kThreads, 1, grid, is_short);
  return true;
}

bool plan_columns(Planner& planner, const sinks::Quantize& sink) {
  const auto choice = planner.find(Shape::kColumns, {SinkKind::kSegments, sink.format});
  if (!choice) return false;
  constexpr int kThreads = ColumnGrid::kThreads;
  const int chunk = choice->kernel.chunk();
  const int64_t cols = planner.job.cols, tile_rows = sink.tiling.tile_rows, tile_cols = sink.tiling.tile_cols;
  const int64_t bands = sink.tiling.bands(planner.job.rows);
  const int64_t wanted_blocks = planner.multiprocessors * ColumnGrid::kBlocksPerSm;
  const bool merges_in_warp = tile_cols <= kWarpSize && std::has_single_bit(static_cast<uint64_t>(tile_cols));
  const bool is_short = tile_rows <= tuning::kOneLaunchColumnRows;

  // A short band's strips are as narrow as it takes for one step to cover its rows, down to 64 bytes.
  int64_t lanes =
      is_short ? clamp<int64_t>(kThreads * ColumnGrid::kRowsPerStep >> ceil_log2(tile_rows), 4, kWarpSize)
               : tuning::kColumnLanes;
  while (lanes > 4 &&
         (cols <= chunk * lanes / 2 || (is_short && 4 * bands * cols < wanted_blocks * chunk * lanes)))
    lanes /= 2;
  const int64_t strips = ceil_div(cols, chunk * lanes);
  const int64_t most_slabs = is_short ? 1 : at_least<int64_t>(wanted_blocks / (strips * bands), 1);
  const int64_t slab_rows =
      round_up(at_most(ceil_div(tile_rows, most_slabs), kMostSlabRows), kThreads / lanes);
  const int64_t slabs = ceil_div(tile_rows, slab_rows), blocks = bands * slabs * strips;

  ColumnGrid grid = {.cols = cols,
                     .tile_cols = tile_cols,
                     .slab_rows = slab_rows,
                     .bands = Bands(sink.tiling),
                     .by_tile_cols = Divider64(tile_cols),
                     .strips = static_cast<uint32_t>(strips),
                     .slabs = static_cast<uint32_t>(slabs),
                     .by_strips = Divider32(strips),
                     .by_slabs = Divider32(slabs),
                     .lanes_log2 = ceil_log2(lanes),
                     .merged_cols = merges_in_warp ? static_cast<int>(tile_cols) : 1,
                     .summary = {}};
  const bool starts_next_early = tile_rows <= tuning::kEarlyStartColumnRows;
  if (slabs > 1 || !merges_in_warp) {
    grid.summary = reserve_summary(planner, bands, slabs, cols, 1);
    planner.add(planner.find(Shape::kMeasureColumns, ranges_for(sink)).value(), blocks, kThreads, 1, grid,
                starts_next_early);
  }
  if (slabs > kMostSlabsReadByAThread || !merges_in_warp) grid.summary = merge(planner, sink, grid.summary);
  planner.add(*choice, blocks, kThreads, 1, grid, starts_next_early);
  return true;
}

}  // namespace quantops::cuda
