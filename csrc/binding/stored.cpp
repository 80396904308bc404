#include "binding/stored.h"

#include "binding/checks.h"
#include "binding/sinks.h"

namespace quantops::binding {
namespace {

DType checked_element(const Call& call, const FormatSpec& format, ScalarType dtype) {
  if (format.element == DType::kE2M1)
    check_dtype(call, "q", dtype, {at::kByte, at::kChar, at::kFloat4_e2m1fn_x2});
  else if (format.element == DType::kUInt4)
    check_dtype(call, "q", dtype, {at::kByte});
  else if (format.id == Format::kFp8)
    check_dtype(call, "q", dtype, {code_dtype_of(format), at::kFloat8_e5m2, at::kByte});
  else
    check_dtype(call, "q", dtype, {code_dtype_of(format), at::kByte});
  return dtype == at::kFloat8_e5m2 ? DType::kE5M2 : format.element;
}

// As kernels will read it.
DType checked_scale_type(const Call& call, const FormatSpec& format, Layout layout, ScalarType dtype) {
  if (format.has_value_typed_scales) {
    check_dtype(call, "scale", dtype, kFloatTypes);
    return to_dtype(dtype);
  }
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
  } else if (format.has_byte_scales()) {
    check_dtype(call, "scale", dtype, {at::kByte, at::kFloat8_e8m0fnu});
  } else {
    check_dtype(call, "scale", dtype, {at::kFloat, at::kBFloat16, at::kHalf, at::kByte, at::kFloat8_e8m0fnu});
  }
  return c10::isFloatingType(dtype) && c10::elementSize(dtype) > 1 ? DType::kF32 : DType::kE8M0;
}

Tensor bytes_in_order(const Tensor& tensor) {
  const Tensor copyable = tensor.element_size() == 1 ? tensor.view(at::kByte) : tensor;
  return copyable.flatten().clone(at::MemoryFormat::Contiguous).view(at::kByte);
}

// Kernels read 16-bit scales only for INT4.
Tensor without_halves(Call& call, const Tensor& scale) {
  if (scale.element_size() != 2) return scale;
  if (call.is_logging) call.log(c10::str("copy: ", call.name_of(scale), " is converted to float32"));
  return call.keep(scale.to(at::kFloat));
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

// Symbolic sizes may leave this open. The call then raises when it runs on real tensors.
void refuse_if_fits_swizzled(const Call& call, const Tensor& scale, const Shape& scale_shape) {
  const SymInt size = scale.sym_size(0);
  if (scale.element_size() != 1 || surely_equal(size, 0)) return;
  if (!surely_equal(size, ScaleLayout(call, Layout::kSwizzled, scale_shape).tensor_shape()[0])) return;
  call.fail(
      "expected scale to have one reading, got a flat one that fits layouts 'row' and 'swizzled'. If it is "
      "row by row, reshape it to ",
      c10::SymIntArrayRef(scale_shape),
      ". If it is swizzled, pass "
      "layout='swizzled' to dequantize_groups, or give linear the result of convert_layout");
}

}  // namespace

void check_zero_point(const Call& call, const FormatSpec& format, const Tensor* zero_point,
                      const Tensor& scale) {
  if (zero_point == nullptr) return;
  if (format.element != DType::kUInt4)
    call.fail("expected no zero_point for format '", format.name, "', got a tensor");
  check_dtype(call, "zero_point", zero_point->scalar_type(), {at::kByte});
  check_shape(call, "zero_point, like scale,", *zero_point, scale.sym_sizes());
}

Stored::Stored(const Call& call, const Tensor& q, const Tensor& scale, const Groups& groups)
    : q_(q), scale_(scale), global_scale_(groups.global_scale), zero_point_(groups.zero_point) {
  const FormatSpec& format = checked_format(call, groups.format);
  const bool is_mxfp4 = format.id == Format::kMxfp4;
  tile_cols_ = is_mxfp4 && groups.size ? checked_size(call, "group_size", *groups.size)
                                       : checked_group_size(call, format, groups.size);
  if (groups.layout) layout_ = ScaleLayout::parse(call, *groups.layout);
  check_layout(call, format, name_of(layout_));
  if (layout_ == Layout::kSwizzled && scale.dim() > 1) layout_ = Layout::kSwizzledBatched;
  element_ = checked_element(call, format, q.scalar_type());
  scale_type_ = checked_scale_type(call, format, layout_, scale.scalar_type());
  check_dims(call, "q", q, 1);
  shape_ = with_last(q.sym_sizes(), q.sym_size(-1) * format.codes_per_byte());
  check_global_scale(call, format, global_scale_, shape_, kFloatTypes);
  check_zero_point(call, format, zero_point_, scale);

  scale_shape_ = grouped(shape_, tile_cols_);
  const bool has_one_float = bytes_of(scale_type_) > 1 && scale.sym_numel().maybe_as_int() == 1;
  if (layout_ == Layout::kRow && (scale.dim() == 0 || has_one_float)) {
    scale_shape_ = {1};
    has_one_scale_ = true;
    return;
  }
  if (layout_ == Layout::kRow) {
    const SymInt last = scale.sym_size(-1);
    const bool is_flat = scale.dim() == 1 && surely_equal(last, rows_of(shape_) * scale_shape_.back());
    if (scale.dim() > 1 && scale.dim() == q.dim() - 1 && surely_equal(scale_shape_.back(), 1)) {
      layout_ = Layout::kOneForEachRow;
    } else if (is_mxfp4 && !is_flat && counts_groups(last, shape_.back(), tile_cols_)) {
      scale_shape_ = scale.dim() == 1 ? Shape{last} : with_last(scale_shape_, last);
    } else if (scale.dim() == 1 && shape_.size() > 1) {
      layout_ = Layout::kFlatRow;
    }
  }
  check_shape(call, "scale", scale, ScaleLayout(call, layout_, scale_shape_).tensor_shape());
  if (!groups.layout && layout_ == Layout::kFlatRow) refuse_if_fits_swizzled(call, scale, scale_shape_);
}

Stored::Stored(const Call& call, const Tensor& q, const Tensor& scale, int64_t tile_rows, int64_t tile_cols)
    : q_(q),
      scale_(scale),
      element_(checked_element(call, spec_of(Format::kFp8), q.scalar_type())),
      scale_type_(checked_scale_type(call, spec_of(Format::kFp8), Layout::kRow, scale.scalar_type())),
      shape_(shape_of(q)),
      tile_rows_(tile_rows),
      tile_cols_(tile_cols) {
  check_dims(call, "q", q, 2);
  scale_shape_ = tiled(shape_, tile_rows, tile_cols);
  check_shape(call, "scale", scale, scale_shape_);
}

QuantizedRows Stored::rows(Call& call) const {
  const auto view_of = [&](const Tensor& tensor, DType dtype) {
    ScaleView view = ScaleLayout(call, layout_, scale_shape_).view(call, tensor, Access::kRead);
    view.dtype = dtype;
    return view;
  };
  const ScaleView scales =
      view_of(scale_type_ == DType::kF32 ? without_halves(call, scale_) : scale_, scale_type_);
  const Tensor global_scale = global_scale_ ? without_halves(call, *global_scale_) : Tensor();
  return {as_rows(call, q_, Access::kRead),
          element_,
          scales,
          tile_rows_ == 1 ? Tiling{1, 1, has_one_scale_ ? kWholeRow : tile_cols_}
                          : tiling_of(q_, tile_rows_, tile_cols_),
          as_global_scale(call, global_scale_ ? &global_scale : nullptr, q_.sizes()),
          zero_point_ ? view_of(*zero_point_, DType::kUInt8) : ScaleView{}};
}

void Stored::decode(Call& call, ScalarType dtype) const {
  check_dtype(call, "out_dtype", dtype, kFloatTypes);
  const StoreSink sink(call, shape_, dtype, InPlace::kNo);
  if (!call.start()) return;
  Job job = job_over(q_);
  job.dtype = to_dtype(dtype);
  job.cols = shape_.back().expect_int();
  job.producer = producers::Decode{rows(call)};
  sink.run(job);
}

Tensor Stored::scales_by_row() const {
  const c10::IntArrayRef shape = c10::asIntArrayRefUnchecked(scale_shape_);
  const Tensor scales = scale_type_ == DType::kF32 ? scale_.to(at::kFloat) : bytes_in_order(scale_);
  if (layout_ == Layout::kPackedTma)
    return scales.view_symint(with_last(scale_shape_, round_up(scale_shape_.back(), 4)))
        .narrow(-1, 0, shape.back());
  if (!is_swizzled(layout_)) return scales.reshape(shape);
  const int64_t all_rows = rows_of(scale_shape_).expect_int();
  const int64_t rows = layout_ == Layout::kSwizzled ? all_rows : shape[shape.size() - 2];
  const int64_t groups = quantops::round_up(shape.back(), 4);
  const Tensor padded =
      scales.view({-1, groups / 4, 32, 4, 4}).transpose(1, 3).reshape({all_rows / rows, -1, groups});
  return padded.narrow(1, 0, rows).narrow(2, 0, shape.back()).reshape(shape);
}

}  // namespace quantops::binding
