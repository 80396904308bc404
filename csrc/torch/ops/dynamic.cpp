// tensor_cast's dynamic quantizers, whose scales are shared along any axes.
#include <ATen/TensorUtils.h>

#include <numeric>

#include "torch/checks.h"
#include "torch/sinks.h"

namespace quantops::binding {
namespace {

using Flags = c10::SmallVector<bool, 6>;
using Sizes = c10::SmallVector<int64_t, 6>;

Flags checked_reduced_dims(const Call& call, const std::vector<int64_t>& dims, int64_t rank) {
  // As in torch, a 0-dimensional tensor has the axes 0 and -1.
  const int64_t axes = std::max<int64_t>(rank, 1);
  Flags is_reduced(axes, dims.empty());
  for (const int64_t dim : dims) {
    if (dim < -axes || dim >= axes)
      call.fail("expected dims to lie in [", -axes, ", ", axes - 1, "], got ", dim);
    if (std::exchange(is_reduced[(dim + axes) % axes], true)) {
      call.fail("expected dims not to be repeated, got ", c10::IntArrayRef(dims));
    }
  }
  is_reduced.resize(rank);
  return is_reduced;
}

// Each scale is then that of zeros, which is what an empty row gets.
void quantize_nothing(Call& call, const Tensor& x, Quantization job, const Tensor& scale,
                      const Tensor* offset) {
  Source source;
  source.dtype = to_dtype(x.scalar_type());
  source.rows = scale.numel();
  job.tiling.tile_cols = kWholeRow;
  job.scales = as_scales(call, dense(call, scale, Access::kWrite).view({-1, 1}), Access::kWrite);
  if (offset)
    job.offsets = as_scales(call, dense(call, *offset, Access::kWrite).view({-1, 1}), Access::kWrite);
  call.backend().quantize(source, job, call);
}

// Kernels take [kept, reduced, kept], where any part may be missing.
struct Reduction {
  int64_t batches = 1, length = 1, columns = 1;
};

std::optional<Reduction> as_reduction(c10::IntArrayRef sizes, const Flags& is_reduced) {
  Reduction reduction;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 1) continue;
    if (!is_reduced[dim]) {
      (reduction.length == 1 ? reduction.batches : reduction.columns) *= sizes[dim];
    } else if (reduction.columns == 1) {
      reduction.length *= sizes[dim];
    } else {
      return std::nullopt;
    }
  }
  return reduction;
}

// The tensor with `cols` for its last size, and the dimensions before it kept apart where they have to be.
Tensor with_width(Call& call, const Tensor& tensor, int64_t cols, Access access) {
  if (tensor.dim() > 0 && tensor.sizes().back() == cols) return tensor;
  const Sizes shape = {tensor.numel() / cols, cols};
  const bool has_view =
      at::detail::computeStride(tensor.sizes(), tensor.strides(), c10::IntArrayRef(shape)).has_value();
  return (has_view ? tensor : dense(call, tensor, access)).view(shape);
}

void quantize_along(Call& call, const Tensor& x, const Flags& is_reduced, Quantization job, const Tensor& q,
                    const Tensor& scale, const Tensor* offset) {
  if (x.numel() == 0) return quantize_nothing(call, x, job, scale, offset);
  const std::optional<Reduction> reduction = as_reduction(x.sizes(), is_reduced);
  if (!reduction) {
    // Reduced axes that lie apart are brought together at the end. The scales' order does not change.
    Sizes order(x.dim());
    std::iota(order.begin(), order.end(), 0);
    std::stable_partition(order.begin(), order.end(), [&](int64_t dim) { return !is_reduced[dim]; });
    Flags sorted = is_reduced;
    std::sort(sorted.begin(), sorted.end());
    return quantize_along(call, x.permute(order), sorted, job, q.permute(order), scale, offset);
  }

  int64_t cols = reduction->length;
  if (reduction->columns > 1) {
    cols = reduction->columns;
    job.tiling = {reduction->length, reduction->length, 1};
  } else if (x.is_contiguous() && q.is_contiguous()) {
    job.tiling = {1, 1, cols};
  } else {
    // Rows with a stride between them stay as they are, and share their scale.
    if (cols % x.sizes().back() == 0) cols = x.sizes().back();
    job.tiling = {reduction->length / cols, reduction->length / cols, cols};
  }
  const auto scales_of = [&](const Tensor& tensor) {
    return as_scales(call, with_width(call, tensor, reduction->columns, Access::kWrite), Access::kWrite);
  };
  job.codes = as_rows(call, with_width(call, q, cols, Access::kWrite), Access::kWrite);
  job.scales = scales_of(scale);
  if (offset != nullptr) job.offsets = scales_of(*offset);
  call.backend().quantize(source_of(call, with_width(call, x, cols, Access::kRead)), job, call);
}

void dynamic_quantize(Call& call, const Tensor& x, const std::vector<int64_t>& dims, ScalarType scale_dtype,
                      Format format, bool has_offset) {
  check_floats(call, "x", x, 0);
  check_dtype(call, "scale_dtype", scale_dtype, kFloatTypes);
  const Flags is_reduced = checked_reduced_dims(call, dims, x.dim());
  Shape scale_shape;
  for (int64_t dim = 0; dim < x.dim() && !dims.empty(); ++dim)
    scale_shape.push_back(is_reduced[dim] ? 1 : x.sym_size(dim));

  const FormatTraits traits = FormatTraits::of(format);
  const Tensor& q = call.result(x.sym_sizes(), traits.code_dtype);
  const Tensor& scale = call.result(scale_shape, scale_dtype);
  const Tensor* offset = has_offset ? &call.result(scale_shape, at::kInt) : nullptr;
  if (!call.start()) return;
  Quantization job;
  job.format = format;
  job.options = traits.options(Rounding::kExact, scale_dtype, 0);
  quantize_along(call, x, is_reduced, job, q, scale, offset);
}

void dynamic_quantize_symmetric(Call& call, const Tensor& x, std::vector<int64_t> dims,
                                ScalarType scale_dtype, ScalarType out_dtype) {
  check_dtype(call, "out_dtype", out_dtype, {at::kChar, at::kFloat8_e4m3fn, at::kFloat8_e5m2});
  dynamic_quantize(call, x, dims, scale_dtype, symmetric_format(out_dtype), false);
}

void dynamic_quantize_asymmetric(Call& call, const Tensor& x, std::vector<int64_t> dims,
                                 ScalarType scale_dtype, ScalarType out_dtype) {
  check_dtype(call, "out_dtype", out_dtype, {at::kChar, at::kByte});
  const Format format = out_dtype == at::kChar ? Format::kAsymmetricInt8 : Format::kAsymmetricUInt8;
  dynamic_quantize(call, x, dims, scale_dtype, format, true);
}

void dynamic_quantize_mxfp4(Call& call, const Tensor& x, int64_t group_size, bool per_row,
                            ScalarType scale_dtype) {
  check_floats(call, "x", x, 1);
  check_dtype(call, "scale_dtype", scale_dtype, {at::kFloat8_e8m0fnu, at::kByte});
  group_size = checked_size(call, "group_size", group_size);
  const FormatTraits format = FormatTraits::of(Format::kMxfp4);
  const ScaleOptions options = format.options(Rounding::kCeil, scale_dtype, 0);
  if (per_row) {
    const GroupSink sink(call, x.sym_sizes(), {format, group_size, Layout::kRow, options, scale_dtype});
    if (call.start()) sink.run(source_of(call, x));
    return;
  }
  const Tensor& q = call.result(with_last(x.sym_sizes(), ceil_div(x.sym_size(-1), 2)), at::kByte);
  const Tensor& scale = call.result({ceil_div(x.sym_size(-1), group_size)}, scale_dtype);
  if (!call.start()) return;
  Quantization job;
  job.format = format.id;
  job.options = options;
  if (x.numel() == 0) return quantize_nothing(call, x, job, scale, nullptr);
  const Source source = source_of(call, x);
  job.tiling = {source.rows, source.rows, group_size};
  job.codes = as_rows(call, q, Access::kWrite);
  job.scales = as_scales(call, scale, Access::kWrite);
  call.backend().quantize(source, job, call);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  const std::string arguments = "Tensor x, int[] dims, ScalarType scale_dtype=" + schema_default(at::kFloat) +
                                ", ScalarType out_dtype=" + schema_default(at::kChar);
  define(library,
         {"dynamic_quantize_symmetric", arguments, {"q", "scale"}, boxed(dynamic_quantize_symmetric)});
  define(library, {"dynamic_quantize_asymmetric",
                   arguments,
                   {"q", "scale", "offset"},
                   boxed(dynamic_quantize_asymmetric)});
  define(library, {"dynamic_quantize_mxfp4",
                   "Tensor x, int group_size, bool per_row=False, ScalarType scale_dtype=" +
                       schema_default(at::kFloat8_e8m0fnu),
                   {"q", "scale"},
                   boxed(dynamic_quantize_mxfp4)});
}

}  // namespace quantops::binding
