#include "binding/norm.h"

#include "binding/operands.h"
#include "binding/overlap.h"

namespace quantops::binding {
namespace {

void check_one_for_each_column(const Call& call, std::string_view name, const Tensor* tensor,
                               const Tensor& x) {
  if (tensor == nullptr) return;
  check_dtype(call, name, tensor->scalar_type(), {x.scalar_type(), at::kFloat});
  Shape shape(std::max<int64_t>(tensor->dim(), 1), 1);
  shape.back() = x.sym_size(-1);
  check_shape(call, name, *tensor, shape);
}

}  // namespace

Norm::Norm(const Call& call, std::string_view name, const Tensor& x, std::string_view weight_name,
           const Tensor* weight, double eps, const NormOptions& options, bool centers)
    : weight_(weight),
      options_(options),
      weight_offset_(to_float32(options.weight_offset)),
      centers_(centers) {
  check_floats(call, name, x, 1);
  check_one_for_each_column(call, weight_name, weight, x);
  eps_ = checked_non_negative(call, "eps", eps);
  check_one_for_each_column(call, "bias", options.bias, x);
  if (!std::isfinite(weight_offset_))
    call.fail("expected weight_offset to be a finite float32, got ", options.weight_offset);
  if (weight == nullptr && options.weight_offset != 0)
    call.fail("expected weight_offset to be 0 without a weight, got ", options.weight_offset);
  check_side_operand(call, "mod_scale", options.mod_scale, x);
  check_side_operand(call, "mod_shift", options.mod_shift, x);
}

producers::Norm& Norm::produce(Call& call, Job& job, const Tensor& x, const Tensor* sum) const {
  const auto kept_apart = [&](const Tensor& tensor) {
    return sum != nullptr && may_overlap(*sum, tensor) ? call.keep(tensor.clone()) : tensor;
  };
  const auto columns = [&](const Tensor* tensor) {
    return tensor ? as_one_row(call, kept_apart(*tensor)) : Broadcast{};
  };
  const auto broadcast = [&](const Tensor* tensor) {
    return tensor && x.numel() != 0 ? as_broadcast(call, kept_apart(*tensor), x.sizes()) : Broadcast{};
  };
  auto& norm = job.producer.emplace<producers::Norm>();
  norm.x = as_rows(call, x, Access::kRead);
  norm.weight = columns(weight_);
  norm.bias = columns(options_.bias);
  norm.mod_scale = broadcast(options_.mod_scale);
  norm.mod_shift = broadcast(options_.mod_shift);
  norm.eps = eps_;
  if (weight_offset_ != 0) norm.weight_offset = weight_offset_;
  norm.centers = centers_;
  return norm;
}

}  // namespace quantops::binding
