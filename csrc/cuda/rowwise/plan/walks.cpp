// Plans the kernels whose lanes walk over a group.
#include "cuda/rowwise/plan/planner.h"

namespace quantops::cuda {

bool plan_walks(Planner& planner, const sinks::Quantize& sink) {
  const auto choice = planner.find(Shape::kWalks, {SinkKind::kSegments, sink.format});
  if (!choice) return false;
  const Job& job = planner.job;
  const int64_t size = sink.tiling.group_size(job.cols), per_row = sink.scales.groups;
  const int64_t lanes = at_most<int64_t>(ceil_div(size, choice->kernel.chunk()), kWarpSize);
  const WalkGrid grid = {job.cols,
                         size,
                         job.rows * per_row,
                         per_row,
                         Divider64(per_row),
                         ceil_log2(lanes),
                         sink.importance.rows};
  planner.add(*choice, ceil_div(grid.groups << grid.lanes_log2, WalkGrid::kThreads), WalkGrid::kThreads, 1,
              grid);
  return true;
}

}  // namespace quantops::cuda
