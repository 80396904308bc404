// The inverse of every group quantizer, in whichever dtypes hold the same bytes.
#include "binding/ops/dequantize_groups.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "binding/checks.h"
#include "binding/sinks.h"

namespace quantops::binding {
namespace {

DType checked_element(const Call& call, const FormatSpec& format, ScalarType dtype) {
  if (format.is_fp4())
    check_dtype(call, "q", dtype, {at::kByte, at::kFloat4_e2m1fn_x2});
  else if (format.id == Format::kFp8)
    check_dtype(call, "q", dtype, {code_dtype_of(format), at::kFloat8_e5m2, at::kByte});
  else
    check_dtype(call, "q", dtype, {code_dtype_of(format), at::kByte});
  return dtype == at::kFloat8_e5m2 ? DType::kE5M2 : format.element;
}

DType checked_scale_type(const Call& call, const FormatSpec& format, Layout layout, ScalarType dtype) {
  if (format.has_global_scale) {
    if (layout == Layout::kPackedTma)
      call.fail("expected a format with E8M0 scales for layout 'packed_tma', got 'nvfp4'");
    check_dtype(call, "scale", dtype, {scale_dtype_of(format), at::kByte});
    return DType::kE4M3;
  }
  if (layout == Layout::kPackedTma) {
    check_dtype(call, "scale, for layout 'packed_tma',", dtype, {at::kInt});
  } else if (is_swizzled(layout)) {
    check_dtype(call, "scale, for a swizzled layout,", dtype, {at::kByte, at::kFloat8_e8m0fnu});
  } else {
    check_dtype(call, "scale", dtype, {scale_dtype_of(format), at::kByte, at::kFloat8_e8m0fnu});
  }
  return dtype == at::kFloat ? DType::kF32 : DType::kE8M0;
}

// True only where it is known, so that a symbolic size is not specialised by the question.
bool surely_equal(const SymInt& a, const SymInt& b) { return TORCH_STATICALLY_KNOWN_TRUE(a.sym_eq(b)); }

// Whether an MXFP4 scale's last size is the number of groups in one row.
bool counts_groups(const SymInt& size, const SymInt& width, int64_t group_size) {
  c10::SymBool fits = size.sym_eq(ceil_div(width, group_size));
  // With an odd group size, the spare nibble of an odd width can look like one more group.
  if (group_size % 2 != 0) fits = fits | size.sym_eq(ceil_div(width - 1, group_size));
  return TORCH_GUARD_OR_FALSE(fits);
}

// Through quantops/_warnings.py, unless the program has no Python.
void warn(const char* message) {
  if (const auto op = c10::Dispatcher::singleton().findOp({"quantops_python::warn", ""})) {
    torch::jit::Stack stack{message};
    op->redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  } else {
    TORCH_WARN_ONCE(message);
  }
}

// Symbolic sizes may leave this open. The call then warns when it runs on real tensors.
void warn_if_fits_swizzled(const Call& call, const Tensor& scale, const Shape& scale_shape) {
  const SymInt size = scale.sym_size(0);
  if (scale.element_size() != 1 || surely_equal(size, 0)) return;
  if (!surely_equal(size, ScaleLayout(call, Layout::kSwizzled, scale_shape).tensor_shape()[0])) return;
  warn(
      "quantops::dequantize_groups: this flat scale fits layout 'swizzled' as well as 'row', and is read as "
      "'row'. Pass layout to say which it is, or decode the results of fp4_quantize with fp4_dequantize");
}

}  // namespace

void dequantize_groups(Call& call, const Tensor& q, const Tensor& scale, std::string_view format_name,
                       std::optional<int64_t> requested_size, std::optional<std::string_view> layout_name,
                       const Tensor* global_scale, ScalarType out_dtype) {
  const FormatSpec& format = checked_format(call, format_name);
  const bool is_mxfp4 = format.id == Format::kMxfp4;
  const int64_t group_size = is_mxfp4 && requested_size ? checked_size(call, "group_size", *requested_size)
                                                        : checked_group_size(call, format, requested_size);
  Layout layout = layout_name ? ScaleLayout::parse(call, *layout_name) : Layout::kRow;
  if (layout == Layout::kSwizzled && scale.dim() > 1) layout = Layout::kSwizzledBatched;
  const DType element = checked_element(call, format, q.scalar_type());
  const DType scale_type = checked_scale_type(call, format, layout, scale.scalar_type());
  check_dims(call, "q", q, 1);
  check_dtype(call, "out_dtype", out_dtype, kFloatTypes);
  const Shape shape = with_last(q.sym_sizes(), q.sym_size(-1) * (format.is_fp4() ? 2 : 1));
  check_global_scale(call, format, global_scale, shape);

  Shape scale_shape = grouped(shape, group_size);
  if (layout == Layout::kRow && scale.dim() > 0) {
    const SymInt last = scale.sym_size(-1);
    const bool is_flat = scale.dim() == 1 && surely_equal(last, rows_of(shape) * scale_shape.back());
    if (is_mxfp4 && !is_flat && counts_groups(last, shape.back(), group_size)) {
      scale_shape = scale.dim() == 1 ? Shape{last} : with_last(scale_shape, last);
    } else if (scale.dim() == 1 && shape.size() > 1) {
      layout = Layout::kFlatRow;
    }
  }
  const bool has_one_scale = layout == Layout::kRow && scale.dim() == 0;
  const ScaleLayout scales(call, layout, has_one_scale ? Shape{1} : scale_shape);
  if (!has_one_scale) check_shape(call, "scale", scale, scales.tensor_shape());
  const StoreSink sink(call, shape, out_dtype, InPlace::kNo);
  if (!layout_name && layout == Layout::kFlatRow) warn_if_fits_swizzled(call, scale, scale_shape);
  if (!call.start()) return;

  ScaleView view = scales.view(call, scale, Access::kRead);
  view.dtype = scale_type;
  Job job = job_over(q);
  job.dtype = to_dtype(out_dtype);
  job.cols = shape.back().expect_int();
  job.producer = producers::Decode{as_rows(call, q, Access::kRead),
                                   element,
                                   view,
                                   {1, 1, has_one_scale ? kWholeRow : group_size},
                                   as_global_scale(call, global_scale, q.sizes())};
  sink.run(job);
}

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  define(library, {"dequantize_groups",
                   "Tensor q, Tensor scale, str format, int? group_size=None, str? layout=None, "
                   "Tensor? global_scale=None, ScalarType out_dtype=" +
                       schema_default(at::kBFloat16),
                   {"output"},
                   boxed(dequantize_groups)});
}

}  // namespace quantops::binding
