// The GEMM problem that the binding hands to a back end.
#pragma once

#include "quantops/quantized_rows.h"

namespace quantops {

// output = x @ weights.T + bias, accumulated in float32. No size is zero.
struct Gemm {
  // What happens to the accumulators.
  struct Epilogue {
    Broadcast bias;    // one row of N, in `dtype` or float32
    DenseRows output;  // M x N
  };

  DType dtype;  // of x and the output
  int64_t m, n, k;
  DenseRows x;            // M x K
  QuantizedRows weights;  // N x K, with one stride
  Epilogue epilogue;
};

}  // namespace quantops
