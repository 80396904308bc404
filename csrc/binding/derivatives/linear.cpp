#include "binding/derivatives/dispatch.h"
#include "binding/formats.h"

namespace quantops::binding {
namespace {

constexpr int64_t kSlabValues = 1 << 23;

Tensor decode(const Backward& backward, const Tensor& q, const Tensor& scale, const c10::IValue& global_scale,
              const c10::IValue& zero_point) {
  const c10::IValue &group_size = backward["group_size"], &tile_rows = backward["tile_rows"];
  if (tile_rows.toInt() == 1) {
    return call_operator("quantops::dequantize_groups", {q, scale, backward["format"], group_size, "row",
                                                         global_scale, at::kFloat, zero_point});
  }
  const int64_t size = group_size.toOptional<int64_t>().value_or(spec_of(Format::kFp8).group_size);
  return call_operator("quantops::dequantize_tiles",
                       {q, scale, tile_rows, size == -1 ? INT32_MAX : size, at::kFloat});
}

// Large weights are decoded a slab of rows at a time, by a loop that fixes their sizes in compiled code.
class WeightSlabs {
 public:
  explicit WeightSlabs(const Backward& backward)
      : backward_(backward),
        n_(backward.tensor("q").sym_size(0).guard_int(__FILE__, __LINE__)),
        k_(backward.tensor("x").sym_size(-1).guard_int(__FILE__, __LINE__)),
        tile_rows_(std::min(backward["tile_rows"].toInt(), n_)),
        slab_rows_(std::max<int64_t>(kSlabValues / k_ / tile_rows_, 1) * tile_rows_) {}

  Tensor multiply(const Tensor& gradient) const {
    Tensor total;
    for (int64_t first = 0; first < n_; first += slab_rows_) {
      const int64_t count = std::min(slab_rows_, n_ - first);
      const Tensor part = widened(gradient.narrow(-1, first, count)).matmul(decode_rows(first, count));
      total = total.defined() ? total + part : part;
    }
    return total;
  }

 private:
  // Scales that all rows share are passed whole.
  Tensor decode_rows(int64_t first, int64_t count) const {
    Tensor scale = backward_.tensor("scale"), global_scale = backward_.tensor("global_scale"),
           zero_point = backward_.tensor("zero_point");
    if (scale.sym_numel() > 1 && !is_one_row_of_groups(scale)) {
      const auto of_rows = [&](const Tensor& all) {
        return all.reshape({quantops::ceil_div(n_, tile_rows_), -1})
            .narrow(0, first / tile_rows_, quantops::ceil_div(count, tile_rows_));
      };
      scale = of_rows(scale);
      if (zero_point.defined()) zero_point = of_rows(zero_point);
    }
    if (global_scale.defined() && global_scale.sym_numel() > 1)
      global_scale = global_scale.reshape({n_, 1}).narrow(0, first, count);
    return decode(backward_, backward_.tensor("q").narrow(0, first, count), scale, or_none(global_scale),
                  or_none(zero_point));
  }

  static c10::IValue or_none(const Tensor& tensor) {
    return tensor.defined() ? c10::IValue(tensor) : c10::IValue();
  }

  bool is_one_row_of_groups(const Tensor& scale) const {
    const FormatSpec& mxfp4 = spec_of(Format::kMxfp4);
    const int64_t size = backward_["group_size"].toOptional<int64_t>().value_or(mxfp4.group_size);
    return backward_["format"].toStringView() == mxfp4.name && scale.dim() == 1 &&
           scale.sym_numel() <= quantops::ceil_div(k_, std::min(size, k_));
  }

  const Backward& backward_;
  int64_t n_, k_, tile_rows_, slab_rows_;
};

Tensor gradient_of_x(const Backward& backward, const Tensor& gradient) {
  const Tensor q = backward.tensor("q");
  if (q.sym_size(0) * backward.tensor("x").sym_size(-1) > kSlabValues)
    return WeightSlabs(backward).multiply(gradient);
  return widened(gradient).matmul(
      decode(backward, q, backward.tensor("scale"), backward["global_scale"], backward["zero_point"]));
}

}  // namespace

void linear_derivative(Backward& backward) {
  backward.give("x", [&] { return gradient_of_x(backward, backward.gradient()); });
  backward.give("bias", [&] { return widened(backward.gradient()); });
}

}  // namespace quantops::binding
