// Plans the kernels whose blocks take two-dimensional pieces: tiles, spans and transpositions.
#include "cuda/rowwise/plan/planner.h"
#include "cuda/rowwise/plan/tuning.h"

namespace quantops::cuda {

bool plan_tiles(Planner& planner, const sinks::Quantize& sink) {
  const Job& job = planner.job;
  const int64_t tile_rows = sink.tiling.tile_rows, tile_cols = sink.tiling.group_size(job.cols);
  if (tile_rows == 1 || sink.tiling.tile_cols < tuning::kNarrowestTile) return false;
  const auto choice = planner.find(Shape::kTiles, {SinkKind::kSegments, sink.format}, tile_cols);
  if (!choice) return false;
  const int chunks = choice->kernel.chunks_per_thread(),
            lanes_log2 = ceil_log2(ceil_div(tile_cols, choice->kernel.chunk()));
  if (lanes_log2 > ceil_log2(kMostThreads) || tile_rows > kMostThreads * chunks) return false;
  const int64_t threads = round_up(ceil_div(tile_rows, chunks) << lanes_log2, kWarpSize);
  const int64_t tiles = sink.tiling.bands(job.rows) * sink.scales.groups;
  if (threads > kMostThreads || tiles > INT32_MAX) return false;
  const auto per_band = static_cast<uint32_t>(sink.scales.groups);
  const TileGrid grid = {
      job.cols, Bands(sink.tiling), per_band, Divider32(per_band), static_cast<int>(tile_cols), lanes_log2};
  planner.add(*choice, tiles, static_cast<int>(threads), 1, grid);
  return true;
}

bool plan_spans(Planner& planner, const sinks::Quantize& sink) {
  const Job& job = planner.job;
  const int64_t tile_cols = sink.tiling.group_size(job.cols);
  const bool is_large = tile_cols * sink.tiling.tile_rows >= tuning::kLargeSpan;
  if (sink.scales.groups > 1 && tile_cols < (is_large ? tuning::kNarrowestLargeSpan : tuning::kNarrowestSpan))
    return false;
  const auto choice = planner.find(Shape::kSpans, {SinkKind::kSegments, sink.format}, tile_cols);
  if (!choice) return false;

  const int64_t spans = sink.tiling.bands(job.rows) * sink.scales.groups;
  const int64_t chunks_per_row = ceil_div(tile_cols, choice->kernel.chunk());
  const int64_t turns =
      ceil_div(chunks_per_row * sink.tiling.tile_rows, SpanGrid::kThreads * SpanGrid::kChunksPerStep);
  const int64_t most_parts = at_least<int64_t>(planner.multiprocessors * tuning::kSpanBlocksPerSm / spans, 1);
  const int64_t steps = ceil_div(turns, most_parts);
  const auto parts = static_cast<uint32_t>(ceil_div(turns, steps)),
             per_band = static_cast<uint32_t>(sink.scales.groups);
  const int64_t blocks = spans * parts;
  SpanGrid grid = {.cols = job.cols,
                   .tile_cols = tile_cols,
                   .bands = Bands(sink.tiling),
                   .parts = parts,
                   .per_band = per_band,
                   .by_parts = Divider32(parts),
                   .by_per_band = Divider32(per_band),
                   .chunks_per_row = chunks_per_row,
                   .steps = steps,
                   .by_chunks_per_row = Divider64(chunks_per_row),
                   .ranges = planner.reserve_scratch(blocks * sizeof(Range)),
                   .padding = {}};
  const SinkId ranges = {SinkKind::kRanges, spec_of(sink.format).has_zero_point};
  planner.add(planner.find(Shape::kMeasureSpans, ranges, tile_cols).value(), blocks, SpanGrid::kThreads, 1,
              grid);
  const int64_t padded_blocks = planner.append_padding(grid.padding, blocks, SpanGrid::kThreads);
  planner.add(*choice, padded_blocks, SpanGrid::kThreads, 1, grid, steps == 1);
  return true;
}

bool plan_transposition(Planner& planner, const producers::Transpose& transposed) {
  const auto choice = planner.find(Shape::kTranspose, SinkKind::kStore, transposed.matrix_rows);
  if (!choice) return false;
  const Job& job = planner.job;
  const int side = TransposeGrid::kSide * choice->kernel.chunk();
  const int64_t across = ceil_div(job.cols, side), down = ceil_div(transposed.matrix_rows, side);
  const TransposeGrid grid = {transposed.matrix_rows,      job.cols,          static_cast<uint32_t>(across),
                              static_cast<uint32_t>(down), Divider32(across), Divider32(down)};
  planner.add(*choice, job.rows / transposed.matrix_rows * down * across,
              TransposeGrid::kSide * TransposeGrid::kSide, 1, grid);
  return true;
}

}  // namespace quantops::cuda
