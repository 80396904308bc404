// The Derivative of each differentiable operator. derivatives/ has a file for each family.
#pragma once

#include "binding/autograd.h"
#include "quantops/activations.h"

namespace quantops::binding {

void act_derivative(Backward& backward);
void relu2_derivative(Backward& backward);
void act_and_mul_derivative(Backward& backward);
void residual_gate_add_derivative(Backward& backward);
void hadamard_derivative(Backward& backward);
void linear_derivative(Backward& backward);
void route_topk_derivative(Backward& backward);
void expert_linear_derivative(Backward& backward);
// Of the operator that its backward pass calls.
void expert_linear_second_derivative(Backward& backward);
void combine_experts_derivative(Backward& backward);
void rms_norm_derivative(Backward& backward);
void layer_norm_derivative(Backward& backward);
// With or without the norms.
void rope_derivative(Backward& backward);

// For silu_and_mul and its like.
void named_gated_derivative(Backward& backward, std::string_view activation);

template <class Function>
void gated_derivative(Backward& backward) {
  named_gated_derivative(backward, Function::kName);
}

}  // namespace quantops::binding
