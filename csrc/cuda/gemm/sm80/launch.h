#pragma once

#include "cuda/gemm/sm80/plan.h"
#include "cuda/gemm/sorted_slots.h"
#include "cuda/runtime/stream.h"

namespace quantops::cuda::gemm::sm80 {

void launch(const Gemm& gemm, const Plan& plan, const Stream& stream);
void launch(const GroupedGemm& grouped, const SortedSlots& sorted, const Plan& plan, const Stream& stream);

}  // namespace quantops::cuda::gemm::sm80
