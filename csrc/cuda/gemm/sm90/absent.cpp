// What a build without sm_90a has in place of launch.cu.
#include <stdexcept>

#include "cuda/gemm/sm90/launch.h"

namespace quantops::cuda::gemm::sm90 {

bool is_runnable(GpuFacts, int) { return false; }

void launch(const Gemm&, const Plan&, const Stream&, Runtime&) {
  throw std::logic_error("quantops: this build has no code for sm_90a");
}

void launch(const GroupedGemm&, const SortedSlots&, Plan, const Stream&, int) {
  throw std::logic_error("quantops: this build has no code for sm_90a");
}

}  // namespace quantops::cuda::gemm::sm90
