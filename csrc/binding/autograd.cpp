#include "binding/autograd.h"

#include <ATen/ExpandUtils.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

namespace quantops::binding {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;

bool is_tensor(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

bool needs_gradient(const c10::IValue& value) {
  if (!is_tensor(value)) return false;
  const at::Tensor& tensor = value.toTensor();
  return (tensor.requires_grad() && at::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
}

void run_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

// Call::start bumps the version of the tensor that it writes. A subclass such as DTensor hands it an inner
// tensor, while autograd watches the outer one.
void run_and_bump_wrappers(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if (!keys.has(c10::DispatchKey::Python)) return run_below_autograd(op, keys, stack);
  const std::vector<c10::Argument>& parameters = op.schema().arguments();
  variable_list wrappers;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const c10::IValue& argument = torch::jit::peek(*stack, i, parameters.size());
    if (parameters[i].alias_info() == nullptr || !is_tensor(argument)) continue;
    if (argument.toTensor().key_set().has(c10::DispatchKey::Python)) wrappers.push_back(argument.toTensor());
  }
  run_below_autograd(op, keys, stack);
  for (const at::Tensor& wrapper : wrappers) wrapper.unsafeGetTensorImpl()->bump_version();
}

struct Invocation {
  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;
  Derivative derivative;
  Stack arguments;
};

// One node type for every operator. Tensors are saved apart from the other arguments, so that
// autograd can check their versions.
struct Operation : torch::autograd::Function<Operation> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* context, at::TensorList tensors, Invocation* invocation) {
    c10::impl::GenericList others(c10::AnyType::get());
    int64_t tensor_mask = 0;
    for (const c10::IValue& argument : invocation->arguments) {
      if (is_tensor(argument)) tensor_mask |= int64_t{1} << others.size();
      others.push_back(argument.isTensor() ? c10::IValue() : argument);
    }
    // The zeros that autograd makes for an unused result are a plain tensor, even among DTensors.
    context->set_materialize_grads(false);
    context->save_for_backward(tensors.vec());
    context->saved_data["others"] = others;
    context->saved_data["tensor_mask"] = tensor_mask;
    context->saved_data["schema"] = reinterpret_cast<int64_t>(&invocation->op.schema());
    context->saved_data["derivative"] = reinterpret_cast<int64_t>(invocation->derivative);

    run_below_autograd(invocation->op, invocation->keys, &invocation->arguments);
    variable_list results;
    for (c10::IValue& result : invocation->arguments) results.push_back(std::move(result).toTensor());
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list tensors = context->get_saved_variables();
    const int64_t tensor_mask = context->saved_data["tensor_mask"].toInt();
    Stack arguments = context->saved_data["others"].toList().vec();
    uint32_t needed_mask = 0;
    for (size_t i = 0, next = 0; i < arguments.size(); ++i) {
      if (!(tensor_mask >> i & 1)) continue;
      needed_mask |= uint32_t{context->needs_input_grad(next)} << i;
      arguments[i] = tensors[next++];
    }
    const auto* schema = reinterpret_cast<const c10::FunctionSchema*>(context->saved_data["schema"].toInt());
    Backward step(*schema, std::move(arguments), needed_mask, gradients);
    if (std::ranges::any_of(gradients, &at::Tensor::defined))
      reinterpret_cast<Derivative>(context->saved_data["derivative"].toInt())(step);
    variable_list results;
    for (size_t i = 0; i < step.given.size(); ++i) {
      if (tensor_mask >> i & 1) results.push_back(std::move(step.given[i]));
    }
    results.emplace_back();  // one for each input of `forward`
    return results;
  }
};

class AutogradKernel final : public c10::OperatorKernel {
 public:
  AutogradKernel(Derivative derivative, uint32_t buffer_mask)
      : derivative_(derivative), buffer_mask_(buffer_mask) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const c10::FunctionSchema& schema = op.schema();
    const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, schema.arguments().size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      const bool matters = derivative_ != nullptr || (buffer_mask_ >> i & 1);
      if (!matters || !needs_gradient(arguments[i])) continue;
      TORCH_CHECK(buffer_mask_ == 0, schema.name(), ": expected ", schema.arguments()[i].name(),
                  " not to require grad, because writing to a buffer is not differentiable. "
                  "Use the allocating form, or torch.no_grad()");
      return record(op, keys, stack);
    }
    if (buffer_mask_ == 0) return run_below_autograd(op, keys, stack);
    run_and_bump_wrappers(op, keys, stack);  // the next key's kernel, without the cost of a dispatch
  }

 private:
  void record(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
    Invocation invocation{op, keys, derivative_, torch::jit::pop(*stack, op.schema().arguments().size())};
    variable_list tensors;
    for (const c10::IValue& argument : invocation.arguments) {
      if (is_tensor(argument)) tensors.push_back(argument.toTensor());
    }
    for (at::Tensor& result : Operation::apply(at::TensorList(tensors), &invocation)) {
      stack->emplace_back(std::move(result));
    }
  }

  Derivative derivative_;
  uint32_t buffer_mask_;
};

}  // namespace

Backward::Backward(const c10::FunctionSchema& schema, std::vector<c10::IValue> arguments,
                   uint32_t needed_mask, at::TensorList gradients)
    : given(arguments.size()),
      schema_(schema),
      arguments_(std::move(arguments)),
      needed_mask_(needed_mask),
      gradients_(gradients) {}

at::Tensor Backward::tensor(std::string_view name) const {
  return has(name) && is_tensor((*this)[name]) ? (*this)[name].toTensor() : at::Tensor();
}

bool Backward::suits_kernels() const {
  const auto is_plain = [](const at::Tensor& gradient) {
    constexpr c10::DispatchKeySet kBatched({c10::DispatchKey::Batched, c10::DispatchKey::FuncTorchBatched});
    return !gradient.defined() || (gradient.layout() == at::kStrided &&
                                   !gradient.key_set().has_any(kBatched) && !gradient._fw_grad(0).defined());
  };
  return !at::GradMode::is_enabled() && std::ranges::all_of(gradients_, is_plain);
}

void Backward::give(std::string_view name, c10::function_ref<at::Tensor()> compute) {
  if (!needs(name)) return;
  const at::Tensor argument = tensor(name), gradient = compute();
  // A weight may have more leading dimensions of size 1 than the values have.
  const c10::SymIntArrayRef shape = argument.sym_sizes();
  const size_t extra_dims = std::max<int64_t>(argument.dim() - gradient.dim(), 0);
  const at::Tensor summed = at::sum_to(gradient, shape.slice(extra_dims));
  given[index_of(name)] =
      (extra_dims == 0 ? summed : summed.reshape_symint(shape)).to(argument.scalar_type());
}

torch::CppFunction autograd_kernel(Derivative derivative, uint32_t buffer_mask) {
  if (derivative == nullptr && buffer_mask == 0) return torch::CppFunction::makeFallthrough();
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<AutogradKernel>(derivative, buffer_mask));
}

torch::CppFunction in_place_kernel(uint32_t buffer_mask) {
  if (buffer_mask == 0) return torch::CppFunction::makeFallthrough();
  return torch::CppFunction::makeFromBoxedFunction<run_and_bump_wrappers>();
}

}  // namespace quantops::binding
