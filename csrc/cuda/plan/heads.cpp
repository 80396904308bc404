// Plans the kernels that rotate heads.
#include "cuda/plan/planner.h"

namespace quantops::cuda {

bool plan_heads(Planner& planner, const transforms::Rope& rope) {
  const Job& job = planner.job;
  const int chunk = planner.kernel(Shape::kHeads, SinkKind::kStore).chunk();
  const bool fits_warp = job.cols <= 2 * chunk * kWarpSize && rope.cos.dtype == rope.sin.dtype;
  auto choice = fits_warp ? planner.find(Shape::kHeads, SinkKind::kStore, rope.pairs) : std::nullopt;
  const bool takes_pairs = !choice;
  if (takes_pairs) choice = planner.find(Shape::kPairs, SinkKind::kStore);
  if (!choice) return false;

  HeadGrid grid = {};
  grid.width = takes_pairs ? job.cols - rope.pairs : job.cols;
  grid.by_width = Divider64(grid.width);
  const int lanes = takes_pairs ? HeadGrid::kThreads : 1 << ceil_log2(ceil_div(job.cols, 2 * chunk));
  int64_t blocks = 0;
  for (int side = 0; side < 2; ++side) {
    grid.first_twin_block = static_cast<uint32_t>(blocks);
    const Job* heads = side == 0 ? &job : job.twin;
    if (heads == nullptr) break;
    grid.rows[side] = heads->rows;
    grid.by_heads[side] = heads->rope->by_heads;
    blocks += ceil_div(heads->rows * (takes_pairs ? grid.width : lanes), HeadGrid::kThreads);
  }
  planner.add(*choice, blocks, lanes, HeadGrid::kThreads / lanes, grid);
  return true;
}

}  // namespace quantops::cuda
