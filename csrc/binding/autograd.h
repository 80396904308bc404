// Gradients are right or refused.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <torch/library.h>

#include <vector>

namespace quantops::binding {

// One step of a backward pass: an operator's arguments by name, and the gradients that come in and go out.
class Backward {
 public:
  Backward(const c10::FunctionSchema& schema, std::vector<c10::IValue> arguments, uint32_t needed_mask,
           at::TensorList gradients);

  bool has(std::string_view name) const { return schema_.argumentIndexWithName(name).has_value(); }
  const c10::IValue& operator[](std::string_view name) const { return arguments_[index_of(name)]; }
  // Undefined for None, and for an argument that this operator does not have.
  at::Tensor tensor(std::string_view name) const;
  // An unused result's gradient is undefined, but never every result's.
  const at::Tensor& gradient(size_t result = 0) const { return gradients_[result]; }

  // Whether the backward kernels can take this step. They have no derivatives and no batching rules.
  bool suits_kernels() const;

  bool needs(std::string_view name) const { return has(name) && (needed_mask_ >> index_of(name) & 1); }
  // If this argument's gradient is needed, it is `compute()`, summed to the argument's shape and in its
  // dtype.
  void give(std::string_view name, c10::function_ref<at::Tensor()> compute);

  // By position, and undefined where none was given.
  std::vector<at::Tensor> given;

 private:
  size_t index_of(std::string_view name) const { return schema_.argumentIndexWithName(name).value(); }

  const c10::FunctionSchema& schema_;
  std::vector<c10::IValue> arguments_;
  uint32_t needed_mask_;
  at::TensorList gradients_;
};

// It is made of dispatched operators, so it can be traced, and in grad mode differentiated again.
using Derivative = void (*)(Backward&);

// Without a derivative, results never require grad.
torch::CppFunction autograd_kernel(Derivative derivative, uint32_t buffer_mask);

// For ADInplaceOrView: tells autograd that the buffers were written.
torch::CppFunction in_place_kernel(uint32_t buffer_mask);

}  // namespace quantops::binding
