// The step that every norm's derivative shares.
#pragma once

#include "binding/derivatives/dispatch.h"

namespace quantops::binding {

// Rows in float32, divided by their root mean square.
struct Normalized {
  Normalized(const Tensor& rows, double eps, bool centers) : centers_(centers) {
    const Tensor wide = widened(rows), centred = centers ? wide - wide.mean(-1, true) : wide;
    const Tensor variance = centred.square().mean(-1, true);
    // As in the kernels, squares that overflow give NaN.
    inverse_rms_ = (variance + eps).masked_fill(variance.isinf(), NAN).rsqrt();
    values = centred * inverse_rms_;
  }

  // The gradient of the rows, from that of `values * weight`.
  Tensor differentiate(const Tensor& gradient, const Tensor& weight) const {
    // Scaled before they are summed, so that no term is much larger than the result.
    const Tensor weighted = times(gradient * inverse_rms_, weight);
    const SymInt width = values.sym_size(-1);
    const Tensor to_rows = weighted - values * (weighted * (values / width)).sum(-1, true);
    return centers_ ? to_rows - (weighted / width).sum(-1, true) : to_rows;
  }

  Tensor values;

 private:
  Tensor inverse_rms_;
  bool centers_;
};

// A weight or a bias as a float32 vector, or undefined.
inline Tensor as_vector(const Tensor& tensor) {
  return tensor.defined() ? widened(tensor).reshape_symint({tensor.sym_size(-1)}) : tensor;
}

inline Tensor offset_weight(const Backward& backward, std::string_view name) {
  const Tensor weight = as_vector(backward.tensor(name));
  return weight.defined() ? weight + backward["weight_offset"].toDouble() : weight;
}

}  // namespace quantops::binding
