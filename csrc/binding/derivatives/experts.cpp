#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/zeros_like.h>

#include "binding/derivatives/dispatch.h"

namespace quantops::binding {

void route_topk_derivative(Backward& backward) {
  backward.give("logits", [&] {
    const Tensor logits = widened(backward.tensor("logits"));
    const torch::jit::Stack chosen =
        results_of("quantops::route_topk",
                   {logits, backward["k"], backward["score"], backward["renormalize"], backward["bias"]});
    const Tensor weights = chosen[0].toTensor(), indices = chosen[1].toTensor().to(at::kLong);
    const bool renormalizes = backward["renormalize"].toBool();
    // For the logarithms of the chosen scores, which takes no division by a sum that may be tiny.
    Tensor to_logs = backward.gradient() * weights;
    if (renormalizes) to_logs = to_logs - weights * to_logs.sum(-1, /*keepdim=*/true);

    const auto spread = [&](const Tensor& values) {
      return at::zeros_like(logits).scatter(-1, indices, values);
    };
    if (backward["score"].toStringView() == "sigmoid")
      return spread(to_logs * logits.gather(-1, indices).neg().sigmoid());
    // Renormalizing cancels softmax's own sum.
    if (renormalizes) return spread(to_logs);
    return spread(to_logs) - logits.softmax(-1) * to_logs.sum(-1, /*keepdim=*/true);
  });
  // It only picks the experts.
  backward.give("bias", [&] { return at::zeros_like(backward.tensor("bias")); });
}

void expert_linear_derivative(Backward& backward) {
  const Tensor indices = backward.tensor("expert_indices");
  backward.give("x", [&] {
    const Tensor of_slots = call_operator(
        "quantops_backward::expert_linear",
        {backward.gradient().to_dense(), indices, backward["q"], backward["scale"], backward["format"],
         backward["group_size"], backward["global_scale"], backward["tile_rows"], backward["zero_point"]});
    return backward.tensor("x").dim() == 2 ? of_slots.sum(1) : of_slots;
  });
  // A bias is an embedding of its expert. A spare row at each end takes the slots that have none.
  backward.give("bias", [&] {
    const SymInt experts = backward.tensor("bias").sym_size(0);
    const Tensor rows = indices.to(at::kLong).clamp(SymInt(-1), experts) + 1;
    return at::embedding_dense_backward_symint(widened(backward.gradient()), rows, experts + 2, -1, false)
        .narrow_symint(0, 1, experts);
  });
}

void expert_linear_second_derivative(Backward& backward) {
  backward.give("gradient", [&] {
    return call_operator("quantops::expert_linear",
                         {backward.gradient(), backward["expert_indices"], backward["q"], backward["scale"],
                          backward["format"], backward["group_size"], backward["global_scale"], c10::IValue(),
                          backward["tile_rows"], backward["zero_point"]});
  });
}

void combine_experts_derivative(Backward& backward) {
  const Tensor gradient = widened(backward.gradient()).unsqueeze(1);
  backward.give("x", [&] { return gradient * widened(backward.tensor("weights")).unsqueeze(2); });
  backward.give("weights", [&] { return (gradient * backward.tensor("x")).sum(2); });
}

}  // namespace quantops::binding
