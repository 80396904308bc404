#include "binding/derivatives.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ScalarOps.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/embedding_dense_backward.h>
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
  if (input.isNone()) return {};
  const Tensor& tensor = input.toTensor();
  return at::sum_to(gradient, tensor.sym_sizes()).to(tensor.scalar_type());
}

// Through the dispatcher, so that the call is traced and differentiated as an ATen operator is.
Tensor call_operator(const char* name, torch::jit::Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
  return std::move(arguments[0]).toTensor();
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

// A norm's operands in float32, undefined where they are absent.
struct NormTerms {
  Tensor values, weight, bias, mod_scale;
  double eps;
  bool centers;
};

NormTerms norm_terms(const Tensor& values, const c10::IValue& weight, double offset, double eps) {
  const Tensor factor =
      weight.isNone() ? Tensor() : widened(weight).reshape_symint({values.sym_size(-1)}) + offset;
  return {values.to(at::kFloat), factor, {}, {}, eps, false};
}

struct NormGradients {
  Tensor values, weight, bias, mod_scale;  // not yet summed over rows
};

Tensor times(const Tensor& values, const Tensor& factor) {
  return factor.defined() ? values * factor : values;
}

// The normalized values, and the inverse of their root mean square.
std::pair<Tensor, Tensor> normalize(const NormTerms& terms) {
  const Tensor centred = terms.centers ? terms.values - terms.values.mean(-1, true) : terms.values;
  const Tensor inverse_rms = (centred.square().mean(-1, true) + terms.eps).rsqrt();
  return {centred * inverse_rms, inverse_rms};
}

NormGradients differentiate_norm(const NormTerms& terms, const Tensor& gradient) {
  const auto [normalized, inverse_rms] = normalize(terms);
  const Tensor to_affine = terms.mod_scale.defined() ? gradient * (terms.mod_scale + 1) : gradient;
  // Scaled before they are summed, so that no term is much larger than the result.
  const Tensor weighted = times(to_affine * inverse_rms, terms.weight);
  const SymInt width = normalized.sym_size(-1);
  Tensor to_values = weighted - normalized * (weighted * (normalized / width)).sum(-1, true);
  if (terms.centers) to_values = to_values - (weighted / width).sum(-1, true);
  Tensor to_mod_scale;
  if (terms.mod_scale.defined()) {
    const Tensor scaled = times(normalized, terms.weight);
    to_mod_scale = gradient * (terms.bias.defined() ? scaled + terms.bias : scaled);
  }
  return {to_values, to_affine * normalized, to_affine, to_mod_scale};
}

// For a weight or a bias, which may have more leading dimensions of size 1 than the values have.
Tensor like_columns(const Tensor& gradient, const c10::IValue& input) {
  if (input.isNone()) return {};
  const Tensor& tensor = input.toTensor();
  return at::sum_to(gradient, c10::SymIntArrayRef(tensor.sym_sizes().back()))
      .reshape_symint(tensor.sym_sizes())
      .to(tensor.scalar_type());
}

// The rotation that (cos, sin, positions, interleaved) describe, and the gradients of its tables.
class Rotation {
 public:
  explicit Rotation(Arguments arguments)
      : arguments_(arguments),
        pairs_(arguments[0].toTensor().sym_size(-1)),
        is_interleaved_(arguments[3].toBool()) {
    cos_ = widened(arguments[0]), sin_ = widened(arguments[1]);
    if (!arguments[2].isNone()) {
      const Tensor& positions = arguments[2].toTensor();
      // One more row, of zeros, stands for every position outside the tables.
      const SymInt rows = cos_.sym_size(0);
      const Tensor outside = positions.lt(0).logical_or(positions.ge(rows));
      index_ = positions.to(at::kLong).masked_fill(outside, rows);
      outside_ = outside.unsqueeze(-1).unsqueeze(-1);
      const auto look_up = [&](const Tensor& table) {
        const Tensor padded = at::cat({table, table.new_zeros_symint({1, pairs_})});
        return at::embedding_symint(padded, index_);
      };
      cos_ = look_up(cos_), sin_ = look_up(sin_);
    }
    cos_ = cos_.unsqueeze(-2), sin_ = sin_.unsqueeze(-2);
  }

  // Returns the gradient of the values that were rotated, and adds to those of the tables.
  Tensor differentiate(const Tensor& values, const Tensor& result_gradient) {
    const Tensor gradient = result_gradient.to(at::kFloat);
    const auto [a, b] = split(values);
    auto [to_first, to_second] = split(gradient);
    // Those tokens' results are NaN, so their gradients often are, and a product with zero would keep that.
    if (outside_.defined())
      to_first = to_first.masked_fill(outside_, 0), to_second = to_second.masked_fill(outside_, 0);
    accumulate(to_cos_, (to_first * a + to_second * b).sum(-2));
    accumulate(to_sin_, (to_second * a - to_first * b).sum(-2));
    const Tensor to_a = to_first * cos_ + to_second * sin_, to_b = to_second * cos_ - to_first * sin_;
    const Tensor rotated =
        is_interleaved_ ? at::stack({to_a, to_b}, -1).reshape_symint(with_last(to_a.sym_sizes(), 2 * pairs_))
                        : at::cat({to_a, to_b}, -1);
    return at::cat({rotated, gradient.slice_symint(-1, 2 * pairs_)}, -1);
  }

  Tensor to_cos() const { return to_table(to_cos_, arguments_[0]); }
  Tensor to_sin() const { return to_table(to_sin_, arguments_[1]); }

 private:
  static void accumulate(Tensor& total, const Tensor& part) { total = total.defined() ? total + part : part; }

  std::pair<Tensor, Tensor> split(const Tensor& heads) const {
    if (is_interleaved_)
      return {heads.slice_symint(-1, 0, 2 * pairs_, 2), heads.slice_symint(-1, 1, 2 * pairs_, 2)};
    return {heads.slice_symint(-1, 0, pairs_), heads.slice_symint(-1, pairs_, 2 * pairs_)};
  }

  Tensor to_table(const Tensor& of_tokens, const c10::IValue& table) const {
    // Tables are mostly constants, and long.
    if (!table.toTensor().requires_grad()) return {};
    if (!index_.defined()) return like(of_tokens, table);
    Shape shape = shape_of(index_);
    shape.push_back(pairs_);
    const SymInt rows = table.toTensor().sym_size(0);
    const Tensor padded =
        at::embedding_dense_backward_symint(at::sum_to(of_tokens, shape), index_, rows + 1, -1, false);
    return like(padded.slice_symint(0, 0, rows), table);
  }

  Arguments arguments_;
  SymInt pairs_;
  bool is_interleaved_;
  Tensor cos_, sin_, index_, outside_, to_cos_, to_sin_;
};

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
  const bool is_apart = !arguments[6].isNone(), is_oai = activation == SwigluOai::kName;
  const std::optional<double> limit = arguments[2].toOptional<double>();
  Tensor x = widened(arguments[0]), gradient = gradients[0].to(at::kFloat);
  const Tensor skipped = skipped_rows(x, arguments[3], arguments[4].toInt(), arguments[5]);
  // Skipped rows may hold NaN, which a product with zero would keep.
  if (skipped.defined()) x = x.masked_fill(skipped, 0), gradient = gradient.masked_fill(skipped, 0);

  const SymInt width = x.sym_size(-1) / 2;
  Tensor gate = x, up;
  if (is_apart)
    up = skipped.defined() ? widened(arguments[6]).masked_fill(skipped, 0) : widened(arguments[6]);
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
  if (is_apart) return {like(to_gate, arguments[0]), {}, {}, {}, {}, {}, like(to_up, arguments[6])};
  // Batched gradients have a rule for reshape, and none for flatten.
  const Tensor to_x =
      is_oai ? at::stack({to_gate, to_up}, -1).reshape_symint(x.sym_sizes()) : at::cat({to_gate, to_up}, -1);
  return {like(to_x, arguments[0])};
}

Gradients named_gated_derivative(const char* activation, Arguments arguments, at::TensorList gradients) {
  const c10::IValue none, &x = arguments[0], &expert_ids = arguments[1], &step = arguments[2];
  if (expert_ids.isNone() || arguments[3].isNone())
    return act_and_mul_derivative({x, activation, none, expert_ids, step, none, none}, gradients);
  // SGLang's sorted rows become an expert id for each row.
  const Tensor by_expert = skipped_rows(x.toTensor(), expert_ids, step.toInt(), none).reshape(-1);
  const Tensor rows = positions(expert_ids.toTensor(), by_expert.sym_size(0));
  const Tensor tokens = arguments[3].toTensor().reshape(-1).index_select(0, rows).to(at::kLong);
  const Tensor is_padding = tokens.lt(0).logical_or(tokens.ge(arguments[5].toSymInt()));
  const Tensor skipped =
      by_expert.logical_or(is_padding).logical_or(rows.ge(arguments[4].toTensor().reshape(1)));
  return act_and_mul_derivative({x, activation, none, skipped.to(at::kInt).neg(), 1, none, none}, gradients);
}

Gradients residual_gate_add_derivative(Arguments arguments, at::TensorList gradients) {
  const Tensor gradient = gradients[0].to(at::kFloat);
  return {gradients[0], like(gradient * widened(arguments[2]), arguments[1]),
          like(gradient * widened(arguments[1]), arguments[2])};
}

Gradients any_norm_derivative(bool centers, bool adds, Arguments arguments, at::TensorList gradients) {
  const c10::IValue none;
  const Arguments rest = arguments.slice(adds ? 2 : 1);
  const c10::IValue &x = arguments[0], &weight = rest[0], &bias = rest[2], &mod_scale = rest[4],
                    &mod_shift = rest[5];
  const c10::IValue& gate = adds ? rest[6] : none;
  Tensor values = x.toTensor();
  if (adds) {
    const Tensor& residual = arguments[1].toTensor();
    values = values.to(residual.scalar_type());
    // With a dimension, a float32 gate promotes the product.
    if (!gate.isNone())
      values = values * (gate.toTensor().dim() == 0 ? gate.toTensor().unsqueeze(0) : gate.toTensor());
    values = (residual + values).to(residual.scalar_type());
  }
  NormTerms terms = norm_terms(values, weight, rest[3].toDouble(), rest[1].toDouble());
  terms.centers = centers;
  if (!bias.isNone()) terms.bias = widened(bias).reshape_symint({values.sym_size(-1)});
  if (!mod_scale.isNone()) terms.mod_scale = widened(mod_scale);
  const Tensor gradient = gradients[0].defined() ? gradients[0].to(at::kFloat) : Tensor();
  // An unused output must not pass on the NaN of a row that cannot be normalized.
  const Tensor zeros = gradient.defined() ? Tensor() : at::zeros_like(terms.values);
  const NormGradients to =
      gradient.defined() ? differentiate_norm(terms, gradient) : NormGradients{zeros, zeros, zeros, zeros};

  const Tensor to_sum = adds && gradients[1].defined() ? to.values + gradients[1] : to.values;
  Gradients results = {like(gate.isNone() ? to_sum : to_sum * widened(gate), x)};
  if (adds) results.push_back(like(to_sum, arguments[1]));
  results.insert(results.end(), {like_columns(to.weight, weight),
                                 {},
                                 like_columns(to.bias, bias),
                                 {},
                                 like(to.mod_scale, mod_scale),
                                 like(gradient.defined() ? gradient : zeros, mod_shift)});
  if (!gate.isNone()) results.push_back(like(to_sum * widened(x), gate));
  return results;
}

// The transform's matrix is symmetric.
Gradients hadamard_derivative(Arguments arguments, at::TensorList gradients) {
  return {call_operator("quantops::hadamard_transform", {gradients[0], arguments[1]})};
}

Gradients linear_derivative(Arguments arguments, at::TensorList gradients) {
  const Tensor gradient = gradients[0].to(at::kFloat);
  const c10::IValue &q = arguments[1], &scale = arguments[2], &group_size = arguments[4],
                    &tile_rows = arguments[7];
  const int64_t size = group_size.toOptional<int64_t>().value_or(spec_of(Format::kFp8).group_size);
  const Tensor weights =
      tile_rows.toInt() == 1
          ? call_operator("quantops::dequantize_groups",
                          {q, scale, arguments[3], group_size, "row", arguments[5], at::kFloat})
          : call_operator("quantops::dequantize_tiles",
                          {q, scale, tile_rows, size == -1 ? INT32_MAX : size, at::kFloat});
  return {like(gradient.matmul(weights), arguments[0]), {}, {}, {}, {}, {}, like(gradient, arguments[6])};
}

Gradients rope_derivative(Arguments arguments, at::TensorList gradients) {
  Rotation rotation(arguments.slice(2));
  Gradients results;
  for (int i = 0; i < 2; ++i) {
    const Tensor gradient = gradients[i].defined() ? gradients[i] : at::zeros_like(arguments[i].toTensor());
    results.push_back(like(rotation.differentiate(widened(arguments[i]), gradient), arguments[i]));
  }
  results.insert(results.end(), {rotation.to_cos(), rotation.to_sin()});
  return results;
}

Gradients qk_norm_rope_derivative(Arguments arguments, at::TensorList gradients) {
  Rotation rotation(arguments.slice(5));
  Gradients results(5);
  for (int i = 0; i < 2; ++i) {
    const Tensor& heads = arguments[i].toTensor();
    const NormTerms terms =
        norm_terms(heads, arguments[2 + i], arguments[9].toDouble(), arguments[4].toDouble());
    const Tensor gradient = gradients[i].defined() ? gradients[i] : at::zeros_like(heads);
    const NormGradients to =
        differentiate_norm(terms, rotation.differentiate(normalize(terms).first * terms.weight, gradient));
    results[i] = like(to.values, arguments[i]);
    results[2 + i] = like_columns(to.weight, arguments[2 + i]);
  }
  results.insert(results.end(), {rotation.to_cos(), rotation.to_sin()});
  return results;
}

}  // namespace quantops::binding
