// tensor_cast's dynamic quantizers, whose scales are shared along any axes.
#include <ATen/TensorUtils.h>

#include <numeric>

#include "binding/checks.h"
#include "binding/sinks.h"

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

struct Results {
  const FormatSpec& format;
  ScaleOptions options;
  Tensor q;
  const Tensor& scale;
  const Tensor* zero_point;
};

// The shape whose last size is `cols`, the product of some last sizes. The dimensions before those stay
// apart.
Sizes shape_with_width(const Tensor& tensor, int64_t cols) {
  Sizes shape(tensor.sizes().begin(), tensor.sizes().end());
  for (int64_t width = 1; width < cols; shape.pop_back()) width *= shape.back();
  shape.push_back(cols);
  return shape;
}

bool has_view_with_width(const Tensor& tensor, int64_t cols) {
  return tensor.is_contiguous() ||
         at::detail::computeStride(tensor.sizes(), tensor.strides(),
                                   c10::IntArrayRef(shape_with_width(tensor, cols)));
}

Tensor with_width(Call& call, const Tensor& tensor, int64_t cols, Access access) {
  if (tensor.dim() > 0 && tensor.sizes().back() == cols) return tensor;
  return (has_view_with_width(tensor, cols) ? tensor : dense(call, tensor, access))
      .view(shape_with_width(tensor, cols));
}

// Finishes a job whose bands have `groups` scales each, and runs it.
void quantize_into(Call& call, Job& job, const Results& results, Tiling tiling, Rows codes, int64_t groups) {
  const auto view_of = [&](const Tensor& tensor) {
    return as_scales(call, with_width(call, tensor, groups, Access::kWrite), Access::kWrite);
  };
  sinks::Quantize& sink = quantize_to(job, results.format, results.options);
  sink.tiling = tiling;
  sink.codes = codes;
  sink.scales = view_of(results.scale);
  if (results.zero_point != nullptr) sink.zero_points = view_of(*results.zero_point);
  call.run(job);
}

// Each scale is then that of zeros, which is what an empty row gets.
void quantize_nothing(Call& call, const Tensor& x, const Results& results) {
  Job job = {to_dtype(x.scalar_type()), results.scale.numel(), 0, {}, producers::Load{}, {}};
  quantize_into(call, job, results, {1, 1, kWholeRow}, {}, 1);
}

// Kernels take [kept, reduced, kept, reduced], where any part may be missing: tiles of a stack of matrices.
struct Reduction {
  int64_t batches = 1, tile_rows = 1, groups = 1, tile_cols = 1;
};

std::optional<Reduction> as_reduction(c10::IntArrayRef sizes, const Flags& is_reduced) {
  Reduction reduction;
  int64_t* const parts[] = {&reduction.batches, &reduction.tile_rows, &reduction.groups,
                            &reduction.tile_cols};
  for (size_t dim = 0, part = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 1) continue;
    if (is_reduced[dim] != (part % 2 == 1) && ++part == std::size(parts)) return std::nullopt;
    *parts[part] *= sizes[dim];
  }
  return reduction;
}

void quantize_along(Call& call, const Tensor& x, const Flags& is_reduced, Results results) {
  if (x.numel() == 0) return quantize_nothing(call, x, results);
  const std::optional<Reduction> reduction = as_reduction(x.sizes(), is_reduced);
  if (!reduction) {
    // The reduced axes are brought together at the end. The scales' order does not change.
    Sizes order(x.dim());
    std::iota(order.begin(), order.end(), 0);
    std::stable_partition(order.begin(), order.end(), [&](int64_t dim) { return !is_reduced[dim]; });
    Flags sorted = is_reduced;
    std::sort(sorted.begin(), sorted.end());
    results.q = results.q.permute(order);
    return quantize_along(call, x.permute(order), sorted, results);
  }

  auto [batches, tile_rows, groups, tile_cols] = *reduction;
  if (groups == 1) {
    // One row holds all the values under a scale, unless their strides call for several.
    const bool is_one_row = has_view_with_width(x, tile_rows) && has_view_with_width(results.q, tile_rows);
    tile_cols = is_one_row ? tile_rows : x.sizes().back();
    tile_rows /= tile_cols;
  }
  Job job = load_of(call, with_width(call, x, groups * tile_cols, Access::kRead));
  const Rows codes =
      as_rows(call, with_width(call, results.q, groups * tile_cols, Access::kWrite), Access::kWrite);
  quantize_into(call, job, results, {tile_rows, tile_rows, tile_cols}, codes, groups);
}

void dynamic_quantize(Call& call, const Tensor& x, const std::vector<int64_t>& dims, ScalarType scale_dtype,
                      const FormatSpec& format) {
  check_floats(call, "x", x, 0);
  check_dtype(call, "scale_dtype", scale_dtype, kFloatTypes);
  const Flags is_reduced = checked_reduced_dims(call, dims, x.dim());
  Shape scale_shape;
  for (int64_t dim = 0; dim < x.dim() && !dims.empty(); ++dim)
    scale_shape.push_back(is_reduced[dim] ? 1 : x.sym_size(dim));

  const Tensor& q = call.result(x.sym_sizes(), code_dtype_of(format));
  const Tensor& scale = call.result(scale_shape, scale_dtype);
  const Tensor* zero_point = format.has_zero_point ? &call.result(scale_shape, at::kInt) : nullptr;
  if (!call.start()) return;
  quantize_along(call, x, is_reduced,
                 {format, options_of(format, Rounding::kExact, scale_dtype, 0), q, scale, zero_point});
}

void dynamic_quantize_symmetric(Call& call, const Tensor& x, std::vector<int64_t> dims,
                                ScalarType scale_dtype, ScalarType out_dtype) {
  check_dtype(call, "out_dtype", out_dtype, {at::kChar, at::kFloat8_e4m3fn, at::kFloat8_e5m2});
  dynamic_quantize(call, x, dims, scale_dtype, symmetric_format(out_dtype));
}

void dynamic_quantize_asymmetric(Call& call, const Tensor& x, std::vector<int64_t> dims,
                                 ScalarType scale_dtype, ScalarType out_dtype) {
  check_dtype(call, "out_dtype", out_dtype, {at::kChar, at::kByte});
  const Format format = out_dtype == at::kChar ? Format::kAsymmetricInt8 : Format::kAsymmetricUInt8;
  dynamic_quantize(call, x, dims, scale_dtype, spec_of(format));
}

void dynamic_quantize_mxfp4(Call& call, const Tensor& x, int64_t group_size, bool per_row,
                            ScalarType scale_dtype) {
  check_floats(call, "x", x, 1);
  check_dtype(call, "scale_dtype", scale_dtype, {at::kFloat8_e8m0fnu, at::kByte});
  group_size = checked_size(call, "group_size", group_size);
  const FormatSpec& format = spec_of(Format::kMxfp4);
  const ScaleOptions options = options_of(format, Rounding::kCeil, scale_dtype, 0);
  if (per_row) {
    return GroupSink(call, x.sym_sizes(), {format, group_size, Layout::kRow, options, scale_dtype}).run_on(x);
  }
  const Tensor& q = call.result(with_last(x.sym_sizes(), ceil_div(x.sym_size(-1), 2)), at::kByte);
  const Tensor& scale = call.result({ceil_div(x.sym_size(-1), group_size)}, scale_dtype);
  if (!call.start()) return;
  const Results results = {format, options, q, scale, nullptr};
  if (x.numel() == 0) return quantize_nothing(call, x, results);
  Job job = load_of(call, x);
  quantize_into(call, job, results, {job.rows, job.rows, group_size}, as_rows(call, q, Access::kWrite),
                scale.numel());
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
