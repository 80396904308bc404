#include <ATen/ops/zeros_like.h>

#include "binding/derivatives/normalized.h"

namespace quantops::binding {
namespace {

// `x`, or the sum as the operator rounds it.
Tensor rows_before_norm(const Backward& backward) {
  const Tensor x = backward.tensor("x"), residual = backward.tensor("residual"),
               gate = backward.tensor("gate");
  if (!residual.defined()) return x;
  // With a dimension, a float32 gate promotes the product.
  const Tensor update =
      times(x.to(residual.scalar_type()), gate.defined() && gate.dim() == 0 ? gate.unsqueeze(0) : gate);
  return (residual + update).to(residual.scalar_type());
}

// Gives the gradients of the operands that follow the norm, and returns that of its rows if it is needed.
Tensor differentiate_output(Backward& backward, bool centers) {
  const Normalized normalized(rows_before_norm(backward), backward["eps"].toDouble(), centers);
  const Tensor weight = offset_weight(backward, "weight"), bias = as_vector(backward.tensor("bias"));
  const Tensor mod_scale = widened(backward.tensor("mod_scale"));
  const auto affine = [&] {
    const Tensor scaled = times(normalized.values, weight);
    return bias.defined() ? scaled + bias : scaled;
  };
  Tensor gradient = widened(backward.gradient());
  if (const Tensor gate = backward.tensor("output_gate"); gate.defined()) {
    const auto gated =
        activation_and_gradient(backward["output_activation"].toStringView(), widened(gate), gradient);
    backward.give("output_gate", [&] {
      const Tensor scaled = mod_scale.defined() ? affine() * (mod_scale + 1) : affine();
      const Tensor shift = backward.tensor("mod_shift");
      return gated.second * (shift.defined() ? scaled + widened(shift) : scaled);
    });
    gradient = gradient * gated.first;
  }
  const Tensor to_affine = mod_scale.defined() ? gradient * (mod_scale + 1) : gradient;
  backward.give("mod_shift", [&] { return gradient; });
  backward.give("mod_scale", [&] { return gradient * affine(); });
  backward.give("bias", [&] { return to_affine; });
  backward.give("weight", [&] { return to_affine * normalized.values; });
  const bool needs_rows = backward.needs("x") || backward.needs("residual") || backward.needs("gate");
  return needs_rows ? normalized.differentiate(to_affine, weight) : Tensor();
}

bool has_kernel(const Backward& backward) {
  for (const char* name : {"mod_scale", "mod_shift", "gate", "output_gate"}) {
    if (backward.tensor(name).defined()) return false;
  }
  return backward.gradient().defined() && backward.suits_kernels();
}

void run_kernel(Backward& backward, bool centers) {
  const Tensor x = backward.tensor("x"), residual = backward.tensor("residual");
  // In one dtype, the two terms of the sum share a gradient, as those of torch's addition do.
  const bool shares = backward.needs("x") && backward.needs("residual") && x.dtype() == residual.dtype();
  const torch::jit::Stack results =
      results_of("quantops_backward::norm",
                 {x, or_none(residual), backward.gradient(),
                  or_none(residual.defined() ? backward.gradient(1) : Tensor()),
                  or_none(backward.tensor("weight")), or_none(backward.tensor("bias")), backward["eps"],
                  backward["weight_offset"], centers, backward.needs("x"),
                  backward.needs("residual") && !shares, backward.needs("weight"), backward.needs("bias")});
  backward.give("x", [&] { return results[0].toTensor(); });
  backward.give("residual", [&] { return results[shares ? 0 : 1].toTensor(); });
  backward.give("weight", [&] { return results[2].toTensor(); });
  backward.give("bias", [&] { return results[3].toTensor(); });
}

void differentiate_norm(Backward& backward, bool centers) {
  if (has_kernel(backward)) return run_kernel(backward, centers);
  Tensor to_sum = backward.has("residual") ? backward.gradient(1) : Tensor();
  if (backward.tensor("gate").defined()) to_sum = widened(to_sum);
  if (!backward.gradient().defined()) {
    // An unused output must not pass on the NaN of a row that cannot be normalized.
    for (const char* name : {"weight", "bias", "mod_scale", "mod_shift"})
      backward.give(name, [&] { return at::zeros_like(backward.tensor(name)); });
  } else if (const Tensor to_rows = differentiate_output(backward, centers); to_rows.defined()) {
    to_sum = to_sum.defined() ? to_rows + to_sum : to_rows;
  }
  backward.give("x", [&] { return times(to_sum, widened(backward.tensor("gate"))); });
  backward.give("residual", [&] { return to_sum; });
  backward.give("gate", [&] { return to_sum * widened(backward.tensor("x")); });
}

}  // namespace

void rms_norm_derivative(Backward& backward) { differentiate_norm(backward, false); }

void layer_norm_derivative(Backward& backward) { differentiate_norm(backward, true); }

}  // namespace quantops::binding
