#include "binding/registration.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "quantops/float_environment.h"

namespace quantops::binding {
namespace {

class DeviceKernel final : public c10::OperatorKernel {
 public:
  DeviceKernel(Body body, uint32_t buffer_mask, size_t keyword_count)
      : body_(std::move(body)), buffer_mask_(buffer_mask), keyword_count_(keyword_count) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    // Copies and views made on the way are no part of any graph.
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const size_t count = op.schema().arguments().size();
    Call call(op.schema(), torch::jit::last(*stack, count), buffer_mask_);
    try {
      const IeeeDefaults while_converting_arguments;
      const c10::IValue* end = stack->data() + stack->size();
      body_(call, {end - count, end - keyword_count_});
    } catch (const std::runtime_error& error) {
      // Only the kernel library's own errors: others carry Python or out-of-memory state.
      if (typeid(error) != typeid(std::runtime_error)) throw;
      call.fail(error.what());
    }
    const std::span<Tensor> results = call.finish();
    torch::jit::drop(*stack, count);
    if (call.allocates()) {
      for (Tensor& result : results) stack->emplace_back(std::move(result));
    }
  }

 private:
  Body body_;
  uint32_t buffer_mask_;
  size_t keyword_count_;
};

void define_overload(torch::Library& library, const Operator& op, const std::string& name,
                     const std::string& signature) {
  c10::FunctionSchema schema = torch::schema((name + signature).c_str());
  TORCH_INTERNAL_ASSERT(schema.arguments().size() <= 32 && op.results.size() <= kMostResults, name);
  uint32_t buffer_mask = 0;
  size_t keyword_count = 0;
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    if (schema.arguments()[i].alias_info() != nullptr)
      buffer_mask |= 1u << i;
    else
      keyword_count += schema.arguments()[i].kwarg_only();
  }
  library.def(std::move(schema), {at::Tag::pt2_compliant_tag});

  using c10::DispatchKey;
  for (const DispatchKey key : {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::Meta}) {
    auto kernel = std::make_unique<DeviceKernel>(op.body, buffer_mask, keyword_count);
    library.impl(name.c_str(), key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  }
  library.impl(name.c_str(), DispatchKey::Autograd, autograd_kernel(op.derivative, buffer_mask));
  library.impl(name.c_str(), DispatchKey::ADInplaceOrView, in_place_kernel(buffer_mask));
  // Torch's fallback for lazily negated tensors expects a written operator to return its buffer.
  library.impl(name.c_str(), DispatchKey::Negative, torch::CppFunction::makeFallthrough());
  library.impl(name.c_str(), DispatchKey::Conjugate, torch::CppFunction::makeFallthrough());
}

}  // namespace

void define(torch::Library& library, const Operator& op) {
  const auto& [positional, keywords] = op.parameters;
  const std::string trailing = keywords.empty() ? "" : ", " + keywords;
  if (op.results.empty()) return define_overload(library, op, op.name, "(" + positional + ") -> ()");
  std::string returns, buffers;
  char alias = 'a';
  for (const char* result : op.results) {
    returns += c10::str(returns.empty() ? "" : ", ", "Tensor ", result);
    buffers += c10::str(", Tensor(", alias++, "!) ", result);
  }
  define_overload(library, op, op.name,
                  c10::str("(", positional, keywords.empty() ? "" : ", *", trailing, ") -> (", returns, ")"));
  if (!op.has_out_form) return;
  define_overload(library, op, c10::str(op.name, ".out"),
                  c10::str("(", positional, ", *", buffers, trailing, ") -> ()"));
}

}  // namespace quantops::binding
