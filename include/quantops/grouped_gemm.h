// The GEMM of a mixture of experts, in which each row of the output has weights of its own choosing.
#pragma once

#include "quantops/gemm.h"

namespace quantops {

// A slot is one token's choice of one expert, and a row of the output. Slots whose index names no expert get
// zeros.
struct GroupedGemm {
  // From one expert's part of each tensor to the next one's, in bytes. Zero where it is shared or absent.
  struct Strides {
    int64_t codes, scales, zero_points, global_scale, bias;
  };

  // With the first expert's weights and bias. Its M counts slots, and is under 2^31.
  Gemm gemm;
  int64_t experts;
  Strides strides;
  Integers expert_indices;  // one for each slot
  int64_t slots_per_row;    // how many adjacent slots read each row of x

  QUANTOPS_INLINE Gemm of_expert(int64_t expert) const {
    Gemm its = gemm;
    its.weights.codes.data += expert * strides.codes;
    its.weights.scales.rows.data += expert * strides.scales;
    its.weights.zero_points.rows.data += expert * strides.zero_points;
    its.weights.global_scale.rows.data += expert * strides.global_scale;
    its.epilogue.bias.rows.data += expert * strides.bias;
    return its;
  }
};

}  // namespace quantops
