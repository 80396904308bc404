#pragma once

#include "cuda/routing/plan.h"
#include "cuda/runtime/stream.h"

namespace quantops::cuda::routing {

void launch(const TopK& top, const TopKPlan& plan, const Stream& stream);
void launch(const Combination& sum, const CombinationPlan& plan, const Stream& stream);

}  // namespace quantops::cuda::routing
