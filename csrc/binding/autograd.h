// Gradients are right or refused.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <vector>

namespace quantops::binding {

// From an operator's arguments and its results' gradients, the gradients of its arguments, by position.
// Those that have none are undefined, or left off the end.
// It is made of dispatched operators, so it can be traced and differentiated again.
// An unused result's gradient is undefined, but never every result's.
using Derivative = std::vector<at::Tensor> (*)(c10::ArrayRef<c10::IValue> arguments,
                                               at::TensorList gradients);

// Without a derivative, results never require grad.
torch::CppFunction autograd_kernel(Derivative derivative, uint32_t buffer_mask);

// For ADInplaceOrView: tells autograd that the buffers were written.
torch::CppFunction in_place_kernel(uint32_t buffer_mask);

}  // namespace quantops::binding
