// What derivatives are made of.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "binding/checks.h"
#include "binding/derivatives.h"

namespace quantops::binding {

// In float32. An absent tensor stays undefined.
inline Tensor widened(const Tensor& tensor) { return tensor.defined() ? tensor.to(at::kFloat) : tensor; }

inline Tensor times(const Tensor& values, const Tensor& factor) {
  return factor.defined() ? values * factor : values;
}

// f(x), and the gradient times f'(x), for float32 tensors.
std::pair<Tensor, Tensor> activation_and_gradient(std::string_view activation, const Tensor& x,
                                                  const Tensor& gradient);

// Through the dispatcher, so that the call is traced and differentiated as an ATen operator is.
inline torch::jit::Stack results_of(const char* name, torch::jit::Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
  return arguments;
}

inline Tensor call_operator(const char* name, torch::jit::Stack arguments) {
  return std::move(results_of(name, std::move(arguments))[0]).toTensor();
}

inline c10::IValue or_none(const Tensor& tensor) { return tensor.defined() ? tensor : c10::IValue(); }

}  // namespace quantops::binding
