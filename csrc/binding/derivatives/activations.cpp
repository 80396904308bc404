#include <ATen/ScalarOps.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include "binding/derivatives/dispatch.h"
#include "quantops/derivatives.h"

namespace quantops::binding {
namespace {

// f(x), and the gradient times f'(x).
std::pair<Tensor, Tensor> differentiate(std::string_view activation, const Tensor& x,
                                        const Tensor& gradient) {
  if (activation == Relu2::kName) return {x.relu().square(), gradient * x.relu() * 2};
  if (activation == Sigmoid::kName) {
    const Tensor logistic = x.sigmoid();
    return {logistic, gradient * logistic * x.neg().sigmoid()};  // 1 - logistic would cancel
  }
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

Tensor either(const Tensor& first, const Tensor& second) {
  return first.defined() ? first.logical_or(second) : second;
}

// Those that SGLang's sorted ids mark as padding.
Tensor padding_rows(const Backward& backward, const Tensor& rows) {
  const Tensor tokens = backward.tensor("sorted_token_ids").reshape(-1).index_select(0, rows).to(at::kLong);
  return tokens.lt(0)
      .logical_or(tokens.ge(backward["num_valid_tokens"].toSymInt()))
      .logical_or(rows.ge(backward.tensor("num_tokens_post_padded").reshape(1)));
}

// [..., 1], or undefined when no row can be skipped.
Tensor skipped_rows(const Backward& backward, const Tensor& x) {
  const Shape shape = with_last(x.sym_sizes(), 1);
  Tensor skipped;
  if (const Tensor ids = backward.tensor("expert_ids"); ids.defined()) {
    // DTensor in torch 2.11 has a rule for this form of division only.
    const Tensor step = at::native::wrapped_scalar_tensor(backward["expert_step"].toInt());
    const Tensor rows = positions(ids, rows_of(shape));
    skipped = ids.reshape(-1).index_select(0, rows.div(step, "floor")).eq(-1);
    if (backward.tensor("sorted_token_ids").defined())
      skipped = skipped.logical_or(padding_rows(backward, rows));
    skipped = skipped.view_symint(shape);
  }
  if (const Tensor counts = backward.tensor("row_counts"); counts.defined())
    skipped = either(skipped, positions(counts, shape[1]).ge(counts.unsqueeze(1)).unsqueeze(2));
  return skipped;
}

template <class... Functions>
bool is_among(List<Functions...>, std::string_view activation) {
  return ((activation == Functions::kName) || ...);
}

void differentiate_activation(Backward& backward, std::string_view input, std::string_view activation) {
  backward.give(input, [&] {
    if (backward.suits_kernels() && is_among(derivatives::Plain{}, activation))
      return call_operator("quantops_backward::act",
                           {backward.tensor(input), backward.gradient(), activation});
    return differentiate(activation, widened(backward.tensor(input)), widened(backward.gradient())).second;
  });
}

void differentiate_gated(Backward& backward, std::string_view input, std::string_view activation,
                         std::optional<double> limit) {
  const Tensor skipped = skipped_rows(backward, backward.tensor(input));
  if (backward.suits_kernels() && is_among(derivatives::Gated{}, activation)) {
    const torch::jit::Stack results =
        results_of("quantops_backward::act_and_mul",
                   {backward.tensor(input), or_none(backward.tensor("up")), backward.gradient(),
                    or_none(skipped), activation, limit, backward.needs(input), backward.needs("up")});
    backward.give(input, [&] { return results[0].toTensor(); });
    backward.give("up", [&] { return results[1].toTensor(); });
    return;
  }
  // Skipped rows may hold NaN, which a product with zero would keep.
  const auto live = [&](const Tensor& tensor) {
    return skipped.defined() ? widened(tensor).masked_fill(skipped, 0) : widened(tensor);
  };
  const Tensor x = live(backward.tensor(input)), gradient = live(backward.gradient());
  const bool is_apart = backward.tensor("up").defined(), is_oai = activation == SwigluOai::kName;

  const SymInt width = x.sym_size(-1) / 2;
  Tensor gate = x, up;
  if (is_apart)
    up = live(backward.tensor("up"));
  else if (is_oai)
    gate = x.slice(-1, 0, std::nullopt, 2), up = x.slice(-1, 1, std::nullopt, 2);
  else
    gate = x.narrow_symint(-1, 0, width), up = x.narrow_symint(-1, width, width);
  const double bound = limit ? to_float32(*limit) : 0;
  Tensor factor = limit ? up.clamp(-bound, bound) : up;
  if (is_oai) factor = factor + 1;
  auto [activated, to_gate] = differentiate(activation, limit ? gate.clamp_max(bound) : gate, gradient);
  to_gate = to_gate * factor;  // last, since a slope of 0 must not meet a product that overflowed
  Tensor to_up = gradient * activated;
  if (limit)
    to_gate = to_gate.masked_fill(gate.gt(bound), 0), to_up = to_up.masked_fill(up.abs().gt(bound), 0);
  backward.give("up", [&] { return to_up; });
  backward.give(input, [&] {
    if (is_apart) return to_gate;
    // Batched gradients have a rule for reshape, and none for flatten.
    return is_oai ? at::stack({to_gate, to_up}, -1).reshape_symint(x.sym_sizes())
                  : at::cat({to_gate, to_up}, -1);
  });
}

}  // namespace

std::pair<Tensor, Tensor> activation_and_gradient(std::string_view activation, const Tensor& x,
                                                  const Tensor& gradient) {
  return differentiate(activation, x, gradient);
}

void act_derivative(Backward& backward) {
  differentiate_activation(backward, "x", backward["activation"].toStringView());
}

void relu2_derivative(Backward& backward) { differentiate_activation(backward, "input", Relu2::kName); }

void act_and_mul_derivative(Backward& backward) {
  std::optional<double> limit = backward["limit"].toOptional<double>();
  if (limit && backward["round_activation"].toBool())
    limit = rounded_to(backward.tensor("x").scalar_type(), to_float32(*limit));
  differentiate_gated(backward, "x", backward["activation"].toStringView(), limit);
}

void named_gated_derivative(Backward& backward, std::string_view activation) {
  differentiate_gated(backward, "input", activation, std::nullopt);
}

}  // namespace quantops::binding
