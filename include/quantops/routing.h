// The problems on either side of the experts' GEMMs: choosing experts, and adding up their outputs.
#pragma once

#include <variant>

#include "quantops/rows.h"

namespace quantops {

enum class Score : uint8_t { kSoftmax, kSigmoid };

// Picks k experts for each token. No size is zero, and there are under 2^31 experts.
struct TopK {
  DType dtype;  // of the logits
  int64_t tokens;
  int experts, k;
  Score score;
  bool renormalizes;
  Rows logits;            // tokens x experts
  Broadcast bias;         // one row
  Rows weights, indices;  // tokens x k, in float32 and int32
};

// output[t] is the sum over j of weights[t, j] * x[t * k + j]. No size is zero.
struct Combination {
  DType dtype;  // of x and the output
  int64_t tokens, k, cols;
  Rows x;
  DType weight_dtype;  // `dtype` or float32
  Rows weights;        // tokens x k
  Rows output;
};

using Routing = std::variant<TopK, Combination>;

}  // namespace quantops
