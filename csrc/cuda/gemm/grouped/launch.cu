// Launches a grouped GEMM's steps.
#include "cuda/gemm/grouped/gather.cuh"
#include "cuda/gemm/grouped/launch.h"
#include "cuda/gemm/grouped/simt.cuh"
#include "cuda/gemm/grouped/sort.cuh"
#include "cuda/gemm/sm80/launch.h"
#include "cuda/gemm/sm90/launch.h"

namespace quantops::cuda::gemm::grouped {

void launch(const GroupedGemm& grouped, const Plan& plan, const Stream& stream, Runtime& runtime) {
  const Gemm& gemm = grouped.gemm;
  char* scratch = plan.sort ? static_cast<char*>(runtime.scratch(plan.scratch.bytes)) : nullptr;
  SortedSlots sorted;
  if (plan.sort) {
    sorted = {reinterpret_cast<SortedSlots::Totals*>(scratch),
              reinterpret_cast<ExpertTile*>(scratch + plan.scratch.tiles),
              reinterpret_cast<uint32_t*>(scratch + plan.scratch.slots)};
    stream.launch(*plan.sort, sort_kernel, grouped.expert_indices, static_cast<uint32_t>(gemm.m),
                  static_cast<uint32_t>(ceil_div(gemm.m, plan.sort->blocks)),
                  static_cast<uint32_t>(grouped.experts), plan.tile_m, sorted);
  }
  if (const auto* mma = std::get_if<sm80::Plan>(&plan.multiplication))
    return sm80::launch(grouped, sorted, *mma, stream);
  if (const auto* wgmma = std::get_if<sm90::Plan>(&plan.multiplication)) {
    GroupedGemm in_order = grouped;
    in_order.gemm.x = DenseRows(Rows{scratch + plan.scratch.x, gemm.k * bytes_of(gemm.dtype), {}});
    stream.launch(*plan.gather, gather_kernel, gemm, Divider32(static_cast<uint32_t>(grouped.slots_per_row)),
                  sorted, reinterpret_cast<Vector<4>*>(in_order.gemm.x.data));
    return sm90::launch(in_order, sorted, *wgmma, stream, runtime.device);
  }
  select(FloatTypes{}, gemm.dtype, [&]<class T>(T) {
    stream.launch(std::get<SimtPlan>(plan.multiplication).shape, simt_kernel<T>, grouped,
                  Divider64(gemm.weights.tiling.group_size(gemm.k)));
  });
}

}  // namespace quantops::cuda::gemm::grouped
