// A grouped GEMM's plan. It depends on the shapes alone, so a CUDA graph follows indices that change.
#pragma once

#include "cuda/gemm/plan.h"

namespace quantops::cuda::gemm::grouped {

// The sort counts each expert's slots in 32 KB of shared memory.
inline constexpr int kMostSortedExperts = 4095;
inline constexpr int kGatherWarps = 8, kSimtWarps = 8;

// For weights that no mainloop reads, and for float32.
struct SimtPlan {
  LaunchShape shape;
};

// Where the parts of SortedSlots and the gathered x start in scratch memory. The totals come first.
struct ScratchLayout {
  int64_t tiles = 0, slots = 0, x = 0, bytes = 0;
};

struct Plan {
  std::variant<sm80::Plan, sm90::Plan, SimtPlan> multiplication;
  // The launches before it. TMA needs x in the sorted order, while mma.sync's loader gathers it.
  std::optional<LaunchShape> sort = {}, gather = {};
  int tile_m = 0;
  ScratchLayout scratch = {};
};

Plan make_plan(const GroupedGemm& grouped, GpuFacts gpu, bool runs_sm90a);

std::vector<std::string> describe(const GroupedGemm& grouped, const Plan& plan);
std::vector<std::string> kernel_names();

}  // namespace quantops::cuda::gemm::grouped
