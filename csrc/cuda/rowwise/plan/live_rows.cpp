// Plans the kernels whose work follows the counts of an expert buffer.
#include "cuda/rowwise/plan/planner.h"

namespace quantops::cuda {
namespace {

bool has_only_counts(const Job& job) {
  return job.mask.row_counts.is_present() && !job.mask.has_ids() &&
         job.rows <= job.mask.batch_rows * LiveGrid::kMostExperts;
}

// A full buffer would keep `full_blocks` busy.
bool add(Planner& planner, Choice choice, const ChunkGrid& chunks, int threads, int64_t full_blocks) {
  const Job& job = planner.job;
  if (job.rows >= ChunkGrid::kMostSlots / chunks.slots_per_row) return false;
  constexpr int kRegisters = 65536, kMostBlocks = 16;  // on a multiprocessor
  // Each quarter of a multiprocessor has registers of its own.
  const int resident_warps = kRegisters / 4 / (kWarpSize * choice.kernel.live_registers()) * 4;
  const int64_t wave = planner.multiprocessors * clamp(resident_warps * kWarpSize / threads, 1, kMostBlocks);
  LiveGrid grid = {static_cast<uint32_t>(job.rows / job.mask.batch_rows),
                   static_cast<uint32_t>(at_most(full_blocks, wave)), chunks};
  const int64_t blocks = planner.append_padding(grid.chunks.padding, grid.blocks, threads);
  planner.add(choice, blocks, threads, 1, grid);
  return true;
}

}  // namespace

bool plan_live_chunks(Planner& planner, SinkId sink, int64_t group_size) {
  const Job& job = planner.job;
  if (!has_only_counts(job)) return false;
  const auto choice = planner.find(Shape::kLiveChunks, sink, group_size);
  if (!choice || group_size > kWarpSize * choice->kernel.chunk()) return false;
  const int chunk = choice->kernel.chunk();
  const ChunkGrid chunks = grid_of_a_row(job, chunk, choice->kernel.has_groups() ? group_size : chunk);
  return add(planner, *choice, chunks, LiveGrid::kThreads,
             ceil_div(job.rows * chunks.slots_per_row, LiveGrid::kThreads));
}

bool plan_live_rows(Planner& planner, SinkId sink) {
  const Job& job = planner.job;
  const auto choice = has_only_counts(job) ? planner.find(Shape::kLiveRows, sink) : std::nullopt;
  if (!choice || job.cols > kMostThreads * choice->kernel.chunk()) return false;
  const ChunkGrid chunks = grid_of_a_row(job, choice->kernel.chunk(), choice->kernel.chunk());
  return add(planner, *choice, chunks, static_cast<int>(round_up(chunks.slots_per_row, kWarpSize)), job.rows);
}

}  // namespace quantops::cuda
