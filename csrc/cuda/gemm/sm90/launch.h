#pragma once

#include "cuda/gemm/sm90/plan.h"
#include "cuda/runtime/stream.h"

namespace quantops::cuda::gemm::sm90 {

// Whether the build has code for sm_90a, and the current device loads it. Its compute capability does not
// settle that.
bool is_runnable(GpuFacts gpu, int device);

void launch(const Gemm& gemm, const Plan& plan, const Stream& stream, Runtime& runtime);
// Its x has a row for each slot, in their sorted order.
void launch(const GroupedGemm& grouped, const SortedSlots& sorted, Plan plan, const Stream& stream,
            int device);

}  // namespace quantops::cuda::gemm::sm90
