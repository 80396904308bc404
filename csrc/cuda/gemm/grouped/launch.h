#pragma once

#include "cuda/gemm/grouped/plan.h"
#include "cuda/runtime/stream.h"

namespace quantops::cuda::gemm::grouped {

void launch(const GroupedGemm& grouped, const Plan& plan, const Stream& stream, Runtime& runtime);

}  // namespace quantops::cuda::gemm::grouped
