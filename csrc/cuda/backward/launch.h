#pragma once

#include "cuda/backward/plan.h"
#include "cuda/runtime/stream.h"

namespace quantops::cuda::backward {

void launch(const ActivationBackward& pass, const ActivationPlan& plan, const Stream& stream);
void launch(const NormBackward& pass, const NormPlan& plan, const PartialSums& sums, const Stream& stream);

}  // namespace quantops::cuda::backward
