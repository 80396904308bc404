// Plans the chunk kernels.
#include "cuda/rowwise/plan/planner.h"
#include "cuda/rowwise/plan/tuning.h"

namespace quantops::cuda {
namespace {

constexpr int64_t kMostSlots = ChunkGrid::kMostSlots;
static_assert(tuning::kEvenLoadUpTo <= 2 * ChunkGrid::kMostThreads);

std::optional<Choice> choose(const Planner& planner, SinkId sink, int64_t group_size) {
  const Job& job = planner.job;
  if (sink.kind == SinkKind::kDefaultGroups) {
    // A launch must hold several stacks.
    const bool stacks = std::get<sinks::Quantize>(job.sink).scales.interleaves_rows() &&
                        job.rows >= tuning::kFewestRowsToStack && job.cols <= 1 << 28;
    if (const auto stacked = stacks ? planner.find(Shape::kStackedChunks, sink, group_size) : std::nullopt)
      return stacked;
  }
  if (sink.kind == SinkKind::kSmallGroups) {
    if (group_size > kWarpSize * planner.kernel(Shape::kChunks, sink).chunk()) return std::nullopt;
    // A thread has one group at most, so with tiny ones most of a full chunk would be padding.
    if (group_size <= planner.kernel(Shape::kTinyChunks, sink).chunk()) {
      if (const auto tiny = planner.find(Shape::kTinyChunks, sink)) return tiny;
    }
  }
  return planner.find(Shape::kChunks, sink, group_size);
}

// `load` is the grid's threads for each multiprocessor.
int threads_for(Kernel kernel, int64_t slots, int64_t load, bool has_mask) {
  if (kernel.producer.kind == ProducerKind::kGated && !has_mask && slots <= tuning::kSmallGatedGridThreads)
    return tuning::kFewChunkThreads;
  if (kernel.sink.kind != SinkKind::kStore && load > tuning::kEvenLoadFrom && load <= tuning::kEvenLoadUpTo)
    return static_cast<int>(round_up(ceil_div(load, 2), kWarpSize));
  if (slots <= tuning::kSmallGridThreads) return tuning::kFewChunkThreads;
  if (has_mask || kernel.sink.kind == SinkKind::kStore) return tuning::kChunkThreads;
  const bool has_default_floats =
      kernel.sink.kind == SinkKind::kDefaultGroups && !kernel.format().has_byte_scales();
  const int threads =
      has_default_floats ? kernel.traits().float_group_threads : kernel.traits().group_threads;
  return load <= tuning::kEvenLoadFrom ? at_most(threads, tuning::kChunkThreads) : threads;
}

}  // namespace

ChunkGrid grid_of_a_row(const Job& job, int chunk, int64_t group_size) {
  const int64_t groups = at_least<int64_t>(ceil_div(job.cols, group_size), 1);
  ChunkGrid grid = {};
  grid.group_size = static_cast<int>(group_size);
  grid.lanes_log2 = ceil_log2(ceil_div(group_size, chunk));
  if (groups << grid.lanes_log2 >= kMostSlots)
    throw std::runtime_error("expected rows of under 2^31 groups or chunks");
  grid.slots_per_row = static_cast<uint32_t>(groups << grid.lanes_log2);
  grid.by_slots_per_row = Divider32(grid.slots_per_row);
  grid.last_group = static_cast<uint32_t>(groups - 1);
  grid.last_group_size = static_cast<int>(job.cols - (groups - 1) * group_size);
  grid.has_mask = job.mask.is_present();
  grid.ignores_skipped = grid.has_mask && !job.mask.fills;
  return grid;
}

bool plan_chunks(Planner& planner, SinkId sink, int64_t group_size) {
  if (plan_live_chunks(planner, sink, group_size)) return true;
  const auto choice = choose(planner, sink, group_size);
  if (!choice) return false;
  const Kernel kernel = choice->kernel;
  ChunkGrid grid =
      grid_of_a_row(planner.job, kernel.chunk(), kernel.has_groups() ? group_size : kernel.chunk());

  // Indices within a launch are 32 bits wide, so the largest jobs take several.
  for (; grid.first_row < planner.job.rows; grid.first_row += grid.rows) {
    const int64_t left = planner.job.rows - grid.first_row;
    const bool is_last = left < kMostSlots && left * grid.slots_per_row < kMostSlots;
    grid.rows = static_cast<uint32_t>(is_last ? left : kMostSlots / grid.slots_per_row);
    const int64_t stacks = ceil_div(grid.rows, ChunkGrid::kStackRows);
    const int64_t slots =
        kernel.shape == Shape::kStackedChunks
            ? round_up(stacks * grid.slots_per_row, ChunkGrid::kStackLanes) * ChunkGrid::kStackRows
            : int64_t{grid.rows} * grid.slots_per_row;
    grid.slots = static_cast<uint32_t>(slots);
    grid.steps = kernel.has_steps() && grid.has_mask && slots >= tuning::kMaskedStepsFromThreads
                     ? tuning::kMaskedSteps
                     : 1;

    const int64_t load = ceil_div(slots, planner.multiprocessors);
    const int threads = threads_for(kernel, slots, load, grid.has_mask);
    const int64_t blocks =
        planner.append_padding(grid.padding, ceil_div(slots, threads * grid.steps), threads);
    const bool is_about_one_wave = load > tuning::kEvenLoadUpTo && load <= tuning::kLateStartUpTo;
    planner.add(*choice, blocks, threads, 1, grid,
                !(kernel.traits().holds_back_next_kernel && is_about_one_wave));
  }
  return true;
}

}  // namespace quantops::cuda
