#include "cuda/shapes/chunk_grid.cuh"

#include <stdexcept>

namespace quantops::cuda {
namespace {

constexpr int64_t kMostSlots = int64_t{1} << 31;

}  // namespace

ChunkGrid::ChunkGrid(const Source& source, int chunk, int64_t size)
    : group_size(static_cast<int>(size)),
      lanes_log2(ceil_log2(ceil_div(size, chunk))),
      has_mask(source.mask.is_present()),
      ignores_skipped(has_mask && !source.mask.fills) {
  const int64_t groups = at_least<int64_t>(ceil_div(source.cols, size), 1);
  if (groups << lanes_log2 >= kMostSlots)
    throw std::runtime_error("expected rows of under 2^31 groups or chunks");
  slots_per_row = static_cast<uint32_t>(groups << lanes_log2);
  by_slots_per_row = Divider32(slots_per_row);
  last_group = static_cast<uint32_t>(groups - 1);
  last_group_size = static_cast<int>(source.cols - (groups - 1) * size);
}

int ChunkGrid::advance(int64_t all_rows, Kernel kernel, const Runtime& runtime) {
  first_row += rows;
  const int64_t left = all_rows - first_row;
  if (left == 0) return 0;
  rows = static_cast<uint32_t>(
      left < kMostSlots && left * slots_per_row < kMostSlots ? left : kMostSlots / slots_per_row);
  const int64_t count =
      kernel.walk == Walk::kStacked
          ? round_up(ceil_div(rows, tuning::kStackRows) * slots_per_row, kStackLanes) * tuning::kStackRows
          : int64_t{rows} * slots_per_row;
  slots = static_cast<uint32_t>(count);
  steps = kernel.has_steps && has_mask && count >= tuning::kMaskedStepsFromThreads ? tuning::kMaskedSteps : 1;

  const int64_t load = ceil_div(count, multiprocessors(runtime));
  is_about_one_wave = load > tuning::kEvenLoadUpTo && load <= tuning::kLateStartUpTo;
  if (kernel.quantizes && load > tuning::kEvenLoadFrom && load <= tuning::kEvenLoadUpTo)
    return static_cast<int>(round_up(ceil_div(load, 2), kWarpSize));
  if (count <= tuning::kSmallGridThreads) return tuning::kFewChunkThreads;
  if (has_mask) return tuning::kChunkThreads;
  return load <= tuning::kEvenLoadFrom ? at_most(kernel.threads, tuning::kChunkThreads) : kernel.threads;
}

}  // namespace quantops::cuda
