// The backward passes that the binding hands to a back end. No size is zero.
// An operand that is absent, or a gradient that is not wanted, has no data.
#pragma once

#include <variant>

#include "quantops/activations.h"
#include "quantops/rows.h"

namespace quantops {

// Where an activation finds `up`: nowhere, in rows of its own, or in the odd columns of `x`.
enum class UpLayout : uint8_t { kNone, kApart, kInterleaved };

struct ActivationBackward {
  DType dtype;
  int64_t rows, cols;  // of `gradient`
  Activation function;
  UpLayout layout = UpLayout::kNone;
  float limit = kInfinity;
  const bool* skipped = nullptr;  // one for each row, which then gets zeros and is not read
  Rows x = {}, up = {}, gradient = {};
  Rows to_x = {}, to_up = {};  // each with one stride
};

// The gradient of a weight or a bias: a sum over all rows, for each column.
struct ColumnSums {
  char* data = nullptr;
  DType dtype = DType::kF32;

  QUANTOPS_INLINE bool is_wanted() const { return data != nullptr; }
};

// The norm is that of `x`, or of `x + residual` rounded to `sum_dtype`.
struct NormBackward {
  DType dtype, sum_dtype;
  int64_t rows, cols;
  float eps, weight_offset;
  bool centers;
  Broadcast weight = {};
  Rows x = {}, gradient = {};
  Rows residual = {}, sum_gradient = {};  // in `sum_dtype`
  Rows to_x = {}, to_residual = {};       // the same values, in `dtype` and `sum_dtype`, with one stride
  ColumnSums to_weight = {}, to_bias = {};

  QUANTOPS_INLINE bool adds() const { return residual.data != nullptr; }
  QUANTOPS_INLINE bool wants_rows() const { return to_x.data != nullptr || to_residual.data != nullptr; }
  QUANTOPS_INLINE int column_sums() const { return to_weight.is_wanted() + to_bias.is_wanted(); }
};

// Rows are dealt into parts, which depend on nothing that varies between runs. Each part adds up its own
// rows in float32, and the parts are then added in a fixed order.
struct PartialSums {
  int64_t parts = 0;
  float *of_weight = nullptr, *of_bias = nullptr;  // parts x cols, where that gradient is wanted

  static size_t bytes(const NormBackward& pass, int64_t parts) {
    return pass.column_sums() * parts * pass.cols * sizeof(float);
  }

  PartialSums(const NormBackward& pass, int64_t count, void* scratch) : parts(count) {
    float* next = static_cast<float*>(scratch);
    if (pass.to_weight.is_wanted()) of_weight = next, next += parts * pass.cols;
    if (pass.to_bias.is_wanted()) of_bias = next;
  }
};

using BackwardPass = std::variant<ActivationBackward, NormBackward>;

}  // namespace quantops
