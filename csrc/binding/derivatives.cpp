#include "binding/derivatives.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ScalarOps.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "binding/checks.h"

namespace quantops::binding {
namespace {

Tensor widened(const c10::IValue& value) { return value.toTensor().to(at::kFloat); }

Tensor like(const Tensor& gradient, const c10::IValue& input) {
  const Tensor& tensor = input.toTensor();
  return at::sum_to(gradient, tensor.sym_sizes()).to(tensor.scalar_type());
}

// f(x), and the gradient times f'(x).
std::pair<Tensor, Tensor> differentiate(std::string_view activation, const Tensor& x,
                                        const Tensor& gradient) {
  if (activation == Relu2::kName) return {x.relu().square(), gradient * x.relu() * 2};
  // Beyond this every slope is 0 or 1 in float32, and far beyond it the formulas multiply Inf by 0.
  constexpr double kSaturated = 128;
  const Tensor bounded = x.clamp(-kSaturated, kSaturated);
  if (activation == Gelu::kName || activation == GeluTanh::kName) {
    const char* approximation = activation == Gelu::kName ? "none" : "tanh";
    return {at::where(x.gt(kSaturated), x, at::gelu(bounded, approximation)),
            at::gelu_backward(gradient, bounded, approximation)};
  }
  TORCH_CHECK(activation == Silu::kName || activation == SwigluOai::kName, "quantops: ", activation,
              " has no derivative");
  const Tensor argument = activation == Silu::kName ? bounded : bounded * 1.702;
  const Tensor logistic = argument.sigmoid();
  return {x * logistic, gradient * logistic * (1 + argument * (1 - logistic))};
}

// 0 to count - 1, made from `like` so that it is a DTensor when that is one.
Tensor positions(const Tensor& like, const SymInt& count) {
  return like.new_ones_symint({count}, at::kLong).cumsum(0) - 1;
}

// [..., 1], or undefined when no row can be skipped.
Tensor skipped_rows(const Tensor& x, const c10::IValue& expert_ids, int64_t expert_step,
                    const c10::IValue& row_counts) {
  const Shape shape = with_last(x.sym_sizes(), 1);
  Tensor skipped;
  if (!expert_ids.isNone()) {
    // DTensor in torch 2.11 has a rule for this form of division only.
    const Tensor step = at::native::wrapped_scalar_tensor(expert_step);
    const Tensor index = positions(expert_ids.toTensor(), rows_of(shape)).div(step, "floor");
    skipped = expert_ids.toTensor().reshape(-1).index_select(0, index).eq(-1).view_symint(shape);
  }
  if (!row_counts.isNone()) {
    const Tensor past =
        positions(row_counts.toTensor(), shape[1]).ge(row_counts.toTensor().unsqueeze(1)).unsqueeze(2);
    skipped = skipped.defined() ? skipped.logical_or(past) : past;
  }
  return skipped;
}

// The gradients of the values and of the weight, before it is summed over rows.
std::pair<Tensor, Tensor> differentiate_norm(const Tensor& values, const Tensor& weight, double eps,
                                             const Tensor& gradient) {
  const Tensor inverse_rms = (values.square().mean(-1, true) + eps).rsqrt();
  const Tensor normalized = values * inverse_rms;
  // Scaled before they are summed, so that no term is much larger than the result.
  const Tensor weighted = gradient * inverse_rms * weight;
  const Tensor projection = (weighted * (normalized / values.sym_size(-1))).sum(-1, true);
  return {weighted - normalized * projection, gradient * normalized};
}

}  // namespace

Gradients act_derivative(Arguments arguments, at::TensorList gradients) {
  const Tensor gradient = gradients[0].to(at::kFloat);
  return {
      like(differentiate(arguments[1].toStringView(), widened(arguments[0]), gradient).second, arguments[0])};
}

Gradients relu2_derivative(Arguments arguments, at::TensorList gradients) {
  return act_derivative({arguments[0], Relu2::kName}, gradients);
}

Gradients act_and_mul_derivative(Arguments arguments, at::TensorList gradients) {
  const std::string_view activation = arguments[1].toStringView();
  const bool is_interleaved = activation == SwigluOai::kName;
  const std::optional<double> limit = arguments[2].toOptional<double>();
  Tensor x = widened(arguments[0]), gradient = gradients[0].to(at::kFloat);
  const Tensor skipped = skipped_rows(x, arguments[3], arguments[4].toInt(), arguments[5]);
  // Skipped rows may hold NaN, which a product with zero would keep.
  if (skipped.defined()) x = x.masked_fill(skipped, 0), gradient = gradient.masked_fill(skipped, 0);

  const SymInt width = x.sym_size(-1) / 2;
  const Tensor gate = is_interleaved ? x.slice(-1, 0, std::nullopt, 2) : x.narrow_symint(-1, 0, width);
  const Tensor up = is_interleaved ? x.slice(-1, 1, std::nullopt, 2) : x.narrow_symint(-1, width, width);
  const double bound = limit ? to_float32(*limit) : 0;
  Tensor factor = limit ? up.clamp(-bound, bound) : up;
  if (is_interleaved) factor = factor + 1;
  auto [activated, to_gate] = differentiate(activation, limit ? gate.clamp_max(bound) : gate, gradient);
  to_gate = to_gate * factor;  // last, since a slope of 0 must not meet a product that overflowed
  Tensor to_up = gradient * activated;
  if (limit)
    to_gate = to_gate.masked_fill(gate.gt(bound), 0), to_up = to_up.masked_fill(up.abs().gt(bound), 0);
  // Batched gradients have a rule for reshape, and none for flatten.
  const Tensor to_x = is_interleaved ? at::stack({to_gate, to_up}, -1).reshape_symint(x.sym_sizes())
                                     : at::cat({to_gate, to_up}, -1);
  return {like(to_x, arguments[0])};
}

Gradients named_gated_derivative(const char* activation, Arguments arguments, at::TensorList gradients) {
  const c10::IValue none;
  return act_and_mul_derivative({arguments[0], activation, none, arguments[1], arguments[2], none},
                                gradients);
}

Gradients residual_gate_add_derivative(Arguments arguments, at::TensorList gradients) {
  const Tensor gradient = gradients[0].to(at::kFloat);
  return {gradients[0], like(gradient * widened(arguments[2]), arguments[1]),
          like(gradient * widened(arguments[1]), arguments[2])};
}

Gradients rms_norm_derivative(Arguments arguments, at::TensorList gradients) {
  const auto [to_x, to_weight] = differentiate_norm(widened(arguments[0]), widened(arguments[1]),
                                                    arguments[2].toDouble(), gradients[0].to(at::kFloat));
  return {like(to_x, arguments[0]), like(to_weight, arguments[1])};
}

Gradients add_rms_norm_derivative(Arguments arguments, at::TensorList gradients) {
  if (!gradients[0].defined()) return {gradients[1], gradients[1], at::zeros_like(arguments[2].toTensor())};
  const Tensor sum = arguments[0].toTensor() + arguments[1].toTensor();
  const auto [to_sum, to_weight] = differentiate_norm(sum.to(at::kFloat), widened(arguments[2]),
                                                      arguments[3].toDouble(), gradients[0].to(at::kFloat));
  const Tensor to_x = like(gradients[1].defined() ? to_sum + gradients[1] : to_sum, arguments[0]);
  return {to_x, to_x, like(to_weight, arguments[2])};
}

}  // namespace quantops::binding
