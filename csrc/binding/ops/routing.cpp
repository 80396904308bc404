// Choosing each token's experts, and adding up their outputs.
#include "binding/checks.h"
#include "binding/derivatives.h"
#include "binding/operands.h"
#include "binding/registration.h"

namespace quantops::binding {
namespace {

void route_topk(Call& call, const Tensor& logits, int64_t k, std::string_view score, bool renormalize,
                const Tensor* bias) {
  check_floats(call, "logits", logits, 1);
  const SymInt experts = logits.sym_size(-1);
  if (!holds(experts.sym_ge(checked_size(call, "k", k))))
    call.fail("expected k to be at most the ", experts, " experts of logits, got ", k);
  if (experts.maybe_as_int() > INT32_MAX)
    call.fail("expected logits to have under 2^31 experts, got ", experts);
  if (score != "softmax" && score != "sigmoid")
    call.fail("expected score to be softmax or sigmoid, got '", score, "'");
  if (bias != nullptr) {
    check_dtype(call, "bias", bias->scalar_type(), kFloatTypes);
    check_shape(call, "bias", *bias, {experts});
  }
  const Shape shape = with_last(logits.sym_sizes(), k);
  const Tensor& weights = call.result(shape, at::kFloat);
  const Tensor& indices = call.result(shape, at::kInt);
  if (!call.start()) return;
  call.run(TopK{.dtype = to_dtype(logits.scalar_type()),
                .tokens = weights.numel() / k,
                .experts = static_cast<int>(logits.size(-1)),
                .k = static_cast<int>(k),
                .score = score == "softmax" ? Score::kSoftmax : Score::kSigmoid,
                .renormalizes = renormalize,
                .logits = as_rows(call, logits, Access::kRead),
                .bias = bias ? as_one_row(call, *bias) : Broadcast{},
                .weights = as_rows(call, weights, Access::kWrite),
                .indices = as_rows(call, indices, Access::kWrite)});
}

void combine_experts(Call& call, const Tensor& x, const Tensor& weights) {
  check_dtype(call, "x", x.scalar_type(), kFloatTypes);
  if (x.dim() != 3) call.fail("expected x to be [tokens, k, N], got shape ", x.sym_sizes());
  check_dtype(call, "weights", weights.scalar_type(), {x.scalar_type(), at::kFloat});
  check_shape(call, "weights", weights, {x.sym_size(0), x.sym_size(1)});
  const Tensor& output = call.result({x.sym_size(0), x.sym_size(2)}, x.scalar_type());
  if (!call.start()) return;
  if (x.size(1) == 0) return void(output.zero_());
  call.run(Combination{.dtype = to_dtype(x.scalar_type()),
                       .tokens = x.size(0),
                       .k = x.size(1),
                       .cols = x.size(2),
                       .x = as_rows(call, x, Access::kRead),
                       .weight_dtype = to_dtype(weights.scalar_type()),
                       .weights = as_rows(call, weights, Access::kRead),
                       .output = as_rows(call, output, Access::kWrite)});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  define(library, {"route_topk",
                   "Tensor logits, int k, str score=\"softmax\", bool renormalize=True, Tensor? bias=None",
                   {"weights", "indices"},
                   boxed(route_topk),
                   route_topk_derivative});
  define(library, {"combine_experts",
                   "Tensor x, Tensor weights",
                   {"output"},
                   boxed(combine_experts),
                   combine_experts_derivative});
}

}  // namespace quantops::binding
