// The route of `linear` where no kernel of ours suits: decode the weights a slab at a time, and call torch's
// GEMM.
#pragma once

#include "binding/call.h"

namespace quantops::binding {

// `decoding` is a job with the weights' decoder as its producer. `output` views as a matrix.
void multiply_in_slabs(Call& call, const Gemm& gemm, const Tensor& x, const Tensor* bias,
                       const Tensor& output);

}  // namespace quantops::binding
