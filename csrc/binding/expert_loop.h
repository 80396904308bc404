// The route of `expert_linear` on CPU: sort the slots by expert, and give each expert's to `linear`'s GEMMs.
#pragma once

#include "binding/call.h"

namespace quantops::binding {

// `bias` is [E, N].
void multiply_expert_by_expert(Call& call, const GroupedGemm& grouped, ScalarType dtype, const Tensor* bias);

}  // namespace quantops::binding
