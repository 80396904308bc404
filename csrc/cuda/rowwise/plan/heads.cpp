// Plans the kernels that rotate heads.
#include "cuda/rowwise/plan/planner.h"
#include "cuda/rowwise/plan/tuning.h"

namespace quantops::cuda {
namespace {

// Finding a token's position and angles takes more instructions than rotating a head, so a large grid's
// threads share that among several.
int steps_for(const Job& job, int lanes) {
  int steps = static_cast<int>(
      clamp<int64_t>(job.rows * lanes / tuning::kFewestHeadThreads, 1, tuning::kMostHeadSteps));
  while (job.rope->heads % steps != 0) --steps;
  return steps;
}

}  // namespace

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
    const int steps = takes_pairs ? 1 : steps_for(*heads, lanes);
    grid.steps[side] = steps;
    grid.runs[side] = heads->rows / steps;
    grid.runs_per_token[side] = heads->rope->heads / steps;
    grid.by_runs_per_token[side] = Divider64(grid.runs_per_token[side]);
    blocks += ceil_div(grid.runs[side] * (takes_pairs ? grid.width : lanes), HeadGrid::kThreads);
  }
  planner.add(*choice, blocks, lanes, HeadGrid::kThreads / lanes, grid);
  return true;
}

}  // namespace quantops::cuda
