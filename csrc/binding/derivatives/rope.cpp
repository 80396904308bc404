#include <ATen/ExpandUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include "binding/derivatives/normalized.h"

namespace quantops::binding {
namespace {

// The rotation that a call describes, and the gradients of its tables.
class Rotation {
 public:
  explicit Rotation(const Backward& backward)
      : cos_(widened(backward.tensor("cos"))),
        sin_(widened(backward.tensor("sin"))),
        pairs_(cos_.sym_size(-1)),
        is_interleaved_(backward["interleaved"].toBool()),
        needs_tables_(backward.needs("cos") || backward.needs("sin")) {
    if (const Tensor positions = backward.tensor("positions"); positions.defined()) {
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
  Tensor differentiate(c10::function_ref<Tensor()> values, const Tensor& result_gradient) {
    const Tensor gradient = result_gradient.to(at::kFloat);
    auto [to_first, to_second] = split(gradient);
    // Those tokens' results are NaN, so their gradients often are, and a product with zero would keep that.
    if (outside_.defined())
      to_first = to_first.masked_fill(outside_, 0), to_second = to_second.masked_fill(outside_, 0);
    if (needs_tables_) {
      const auto [a, b] = split(values());
      accumulate(to_cos_, (to_first * a + to_second * b).sum(-2));
      accumulate(to_sin_, (to_second * a - to_first * b).sum(-2));
    }
    const Tensor to_a = to_first * cos_ + to_second * sin_, to_b = to_second * cos_ - to_first * sin_;
    const Tensor rotated =
        is_interleaved_ ? at::stack({to_a, to_b}, -1).reshape_symint(with_last(to_a.sym_sizes(), 2 * pairs_))
                        : at::cat({to_a, to_b}, -1);
    return at::cat({rotated, gradient.slice_symint(-1, 2 * pairs_)}, -1);
  }

  void give_tables(Backward& backward) const {
    backward.give("cos", [&] { return to_table(to_cos_, backward.tensor("cos")); });
    backward.give("sin", [&] { return to_table(to_sin_, backward.tensor("sin")); });
  }

 private:
  static void accumulate(Tensor& total, const Tensor& part) { total = total.defined() ? total + part : part; }

  std::pair<Tensor, Tensor> split(const Tensor& heads) const {
    if (is_interleaved_)
      return {heads.slice_symint(-1, 0, 2 * pairs_, 2), heads.slice_symint(-1, 1, 2 * pairs_, 2)};
    return {heads.slice_symint(-1, 0, pairs_), heads.slice_symint(-1, pairs_, 2 * pairs_)};
  }

  Tensor to_table(const Tensor& of_tokens, const Tensor& table) const {
    if (!index_.defined()) return of_tokens;
    Shape shape = shape_of(index_);
    shape.push_back(pairs_);
    const SymInt rows = table.sym_size(0);
    const Tensor padded =
        at::embedding_dense_backward_symint(at::sum_to(of_tokens, shape), index_, rows + 1, -1, false);
    return padded.slice_symint(0, 0, rows);
  }

  Tensor cos_, sin_;
  SymInt pairs_;
  bool is_interleaved_, needs_tables_;
  Tensor index_, outside_, to_cos_, to_sin_;
};

}  // namespace

void rope_derivative(Backward& backward) {
  Rotation rotation(backward);
  for (const int result : {0, 1}) {
    const std::string name = result == 0 ? "q" : "k", weight_name = name + "_weight";
    const Tensor heads = backward.tensor(name);
    const Tensor gradient =
        backward.gradient(result).defined() ? backward.gradient(result) : at::zeros_like(heads);
    if (!backward.has(weight_name)) {
      const Tensor to_heads = rotation.differentiate([&] { return widened(heads); }, gradient);
      backward.give(name, [&] { return to_heads; });
      continue;
    }
    const Normalized normalized(heads, backward["eps"].toDouble(), false);
    const Tensor weight = offset_weight(backward, weight_name);
    const Tensor to_weighted = rotation.differentiate([&] { return normalized.values * weight; }, gradient);
    backward.give(name, [&] { return normalized.differentiate(to_weighted, weight); });
    backward.give(weight_name, [&] { return to_weighted * normalized.values; });
  }
  rotation.give_tables(backward);
}

}  // namespace quantops::binding
