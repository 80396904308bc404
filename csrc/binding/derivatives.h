// The Derivative of each differentiable operator.
#pragma once

#include "binding/autograd.h"
#include "quantops/activations.h"

namespace quantops::binding {

using Arguments = c10::ArrayRef<c10::IValue>;
using Gradients = std::vector<at::Tensor>;

Gradients act_derivative(Arguments arguments, at::TensorList gradients);
Gradients relu2_derivative(Arguments arguments, at::TensorList gradients);
Gradients act_and_mul_derivative(Arguments arguments, at::TensorList gradients);
Gradients residual_gate_add_derivative(Arguments arguments, at::TensorList gradients);
Gradients hadamard_derivative(Arguments arguments, at::TensorList gradients);
Gradients linear_derivative(Arguments arguments, at::TensorList gradients);
Gradients rope_derivative(Arguments arguments, at::TensorList gradients);
Gradients qk_norm_rope_derivative(Arguments arguments, at::TensorList gradients);

Gradients any_norm_derivative(bool centers, bool adds, Arguments arguments, at::TensorList gradients);

template <bool Centers, bool Adds>
Gradients norm_derivative(Arguments arguments, at::TensorList gradients) {
  return any_norm_derivative(Centers, Adds, arguments, gradients);
}

Gradients named_gated_derivative(const char* activation, Arguments arguments, at::TensorList gradients);

// For silu_and_mul and its like.
template <class Function>
Gradients gated_derivative(Arguments arguments, at::TensorList gradients) {
  return named_gated_derivative(Function::kName, arguments, gradients);
}

}  // namespace quantops::binding
