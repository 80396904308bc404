// Plans the kernels that hold a row in a block, and those for rows that are too long for that.
#include "cuda/rowwise/plan/planner.h"
#include "cuda/rowwise/plan/tuning.h"

namespace quantops::cuda {
namespace {

int64_t threads_needed(Kernel kernel, int64_t size) {
  return ceil_div(size, kernel.chunk() * kernel.chunks_per_thread());
}

// Whether to give a segment a thread for each 32 bytes of input. Otherwise threads hold all they can, which
// keeps more loads in flight but takes each of them longer.
bool should_spread(Kernel spread, int64_t segments, int64_t size) {
  const ProducerTraits& traits = spread.traits();
  const int64_t threads = size / (spread.chunk() * spread.chunks_per_thread());
  if (threads <= kWarpSize) return true;
  const bool is_light = traits.inputs == 1 && (spread.has_segments() || spread.sink.kind == SinkKind::kStore);
  if (threads > (is_light ? tuning::kWidestSpreadLightRow : tuning::kWidestSpreadRow)) return false;
  // With statistics and two inputs, a thread that holds all it can has too few registers left.
  return (traits.has_row_statistics && traits.inputs == 2) || segments * threads <= tuning::kSpreadRowThreads;
}

std::optional<Choice> choose(const Planner& planner, SinkId sink, int64_t segments, int64_t size) {
  const auto find = [&](Shape shape) {
    return threads_needed(planner.kernel(shape, sink), size) <= kMostThreads ? planner.find(shape, sink, size)
                                                                             : std::nullopt;
  };
  if (size <= tuning::kWidestNarrowRow) {
    if (const auto narrow = find(Shape::kNarrowRows)) return narrow;
  }
  const bool spreads = should_spread(planner.kernel(Shape::kSpreadRows, sink), segments, size);
  const auto preferred = find(spreads ? Shape::kSpreadRows : Shape::kFullRows);
  if (preferred && preferred->kernel.addressing == Addressing::kDense) return preferred;
  const auto other = find(spreads ? Shape::kFullRows : Shape::kSpreadRows);
  return other && (!preferred || other->kernel.addressing < preferred->kernel.addressing) ? other : preferred;
}

}  // namespace

bool plan_rows(Planner& planner, SinkId sink, int64_t segment_size, int64_t small_group_size) {
  const Job& job = planner.job;
  if (segment_size == job.cols && plan_live_rows(planner, sink)) return true;
  const int chunk = planner.kernel(Shape::kSpreadRows, sink).chunk();
  const int64_t group_size = small_group_size != 0 ? small_group_size : chunk;
  if (group_size < chunk || group_size > kWarpSize * chunk) return false;
  // A Hadamard block cannot reach into another segment.
  if (job.hadamard.size != 0 && segment_size % job.hadamard.size != 0) return false;

  RowGrid grid = {};
  grid.per_row = at_least<int64_t>(ceil_div(job.cols, segment_size), 1);
  grid.segments = job.rows * grid.per_row;
  const auto choice = choose(planner, sink, grid.segments, segment_size);
  if (!choice) return false;
  grid.by_per_row = Divider64(grid.per_row);
  grid.size = static_cast<int>(segment_size);
  grid.last_size = static_cast<int>(job.cols - (grid.per_row - 1) * segment_size);
  grid.has_mask = job.mask.is_present();
  grid.group_lanes_log2 = ceil_log2(group_size / chunk);
  grid.last_group = static_cast<int>(ceil_div(job.cols, group_size) - 1);

  const Kernel kernel = choice->kernel;
  const int64_t needed = threads_needed(kernel, segment_size);
  const bool shares_warps =
      needed < kWarpSize && (kernel.shape == Shape::kNarrowRows || kernel.chunks_per_thread() == 1);
  const int lanes = shares_warps ? 1 << at_least(ceil_log2(needed), grid.group_lanes_log2)
                                 : static_cast<int>(round_up(needed, kWarpSize));
  const int height = lanes <= kWarpSize ? tuning::kNarrowRowThreads / lanes : 1;
  const int64_t blocks =
      planner.append_padding(grid.padding, ceil_div(grid.segments, height), lanes * height);
  // With about a block for each multiprocessor, these large ones would start early two to one.
  const bool piles_up = sink.kind == SinkKind::kStatic && lanes > tuning::kWidestSpreadLightRow &&
                        2 * blocks > planner.multiprocessors && blocks <= planner.multiprocessors;
  planner.add(*choice, blocks, lanes, height, grid, !piles_up);
  return true;
}

bool plan_long_rows(Planner& planner) {
  const auto choice = planner.find(Shape::kLongRows, SinkKind::kStore);
  if (!choice) return false;
  const Job& job = planner.job;
  const int64_t step_cols = kMostThreads * choice->kernel.chunk();
  LongRowGrid grid = {};
  grid.cols = job.cols;
  grid.steps = ceil_div(job.cols, step_cols);
  const auto cut_into = [&](int64_t most_parts) {
    grid.part_cols = ceil_div(grid.steps, most_parts) * step_cols;
    grid.parts = static_cast<uint32_t>(ceil_div(job.cols, grid.part_cols));
    grid.by_parts = Divider32(grid.parts);
    return job.rows * grid.parts;
  };
  // Only a sum of squares can be split.
  if (2 * job.rows > planner.multiprocessors || std::get<producers::Norm>(job.producer).centers) {
    const int64_t blocks = cut_into(1);
    planner.add(*choice, blocks, kMostThreads, 1, grid);
    return true;
  }
  grid.has_totals = true;
  grid.squares = planner.reserve_scratch(job.rows * grid.steps * kMostThreads * sizeof(float));
  grid.totals = planner.reserve_scratch(job.rows * kMostThreads * sizeof(float));
  const int64_t blocks = cut_into(tuning::kLongRowBlocksPerSm * planner.multiprocessors / job.rows);
  planner.add(planner.find(Shape::kSquareLongRows, SinkKind::kStore).value(), blocks, kMostThreads, 1, grid);
  planner.add(Planner::helper(Shape::kAddLongRowSquares, SinkKind::kStore),
              job.rows * kMostThreads / kWarpSize, kWarpSize, 1, grid);
  planner.add(*choice, blocks, kMostThreads, 1, grid);
  return true;
}

}  // namespace quantops::cuda
