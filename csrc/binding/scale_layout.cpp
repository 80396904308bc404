#include "binding/scale_layout.h"

#include "binding/checks.h"

namespace quantops::binding {
namespace {

// In the order of Layout.
constexpr std::string_view kNames[] = {"row",        "column",   "column_tma",
                                       "packed_tma", "swizzled", "swizzled_batched"};

bool is_column_major(Layout layout) {
  return layout == Layout::kColumn || layout == Layout::kColumnTma || layout == Layout::kPackedTma;
}

}  // namespace

std::string_view name_of(Layout layout) { return kNames[static_cast<int>(layout)]; }

Layout ScaleLayout::parse(const Call& call, std::string_view name, std::string_view argument) {
  const auto* found = std::ranges::find(kNames, name);
  if (found == std::end(kNames)) {
    call.fail("expected ", argument, " to be ", one_of({std::begin(kNames), std::end(kNames)}), ", got '",
              name, "'");
  }
  return static_cast<Layout>(found - kNames);
}

ScaleLayout::ScaleLayout(const Call& call, Layout layout, Shape shape)
    : layout_(layout), shape_(std::move(shape)) {
  if ((is_column_major(layout) || layout == Layout::kSwizzledBatched) && shape_.size() < 2) {
    call.fail("expected 2 or more dimensions for layout '", name_of(layout), "', got ", shape_.size());
  }
}

Shape ScaleLayout::tensor_shape() const {
  switch (layout_) {
    case Layout::kPackedRow:
    case Layout::kPackedTma:
      return with_last(shape_, ceil_div(shape_.back(), 4));
    case Layout::kSwizzled:
      return {round_up(rows_of(shape_), kSwizzleRows) * round_up(shape_.back(), 4)};
    case Layout::kSwizzledBatched: {
      Shape padded = with_last(shape_, round_up(shape_.back(), 4));
      padded[padded.size() - 2] = round_up(shape_[shape_.size() - 2], kSwizzleRows);
      return padded;
    }
    case Layout::kOneForEachRow:
      return Shape(shape_.begin(), shape_.end() - 1);
    case Layout::kFlatRow:
      return {rows_of(shape_) * shape_.back()};
    default:
      return shape_;
  }
}

const Tensor& ScaleLayout::declare_result(Call& call, ScalarType dtype) const {
  const Shape shape = tensor_shape();
  if (layout_ == Layout::kPackedTma) dtype = at::kInt;
  if (!is_column_major(layout_)) return call.result(shape, dtype);
  const int row_dim = static_cast<int>(shape.size()) - 2;
  Shape strides(shape.size(), 1);
  strides.back() = layout_ == Layout::kColumn ? shape[row_dim] : round_up(shape[row_dim], 4);
  SymInt size = strides.back() * shape.back();
  for (int dim = row_dim - 1; dim >= 0; --dim) {
    strides[dim] = size;
    size *= shape[dim];
  }
  return call.strided_result(shape, strides, size, dtype);
}

int64_t ScaleLayout::matrix_rows() const {
  return (layout_ == Layout::kSwizzledBatched ? shape_[shape_.size() - 2] : rows_of(shape_)).expect_int();
}

ScaleView ScaleLayout::view(Call& call, const Tensor& tensor, Access access) const {
  if (layout_ == Layout::kOneForEachRow) return as_scales(call, tensor.unsqueeze(-1), access);
  const bool is_flat = is_swizzled(layout_) || layout_ == Layout::kFlatRow;
  ScaleView view = as_scales(call, is_flat ? dense(call, tensor, access) : tensor, access);
  view.groups = shape_.back().expect_int();
  if (layout_ == Layout::kPackedTma || layout_ == Layout::kPackedRow) {
    view.packing = Packing::kWords;
    view.dtype = DType::kE8M0;
  } else if (is_swizzled(layout_)) {
    view.packing = Packing::kSwizzled;
    view.rows.stride = quantops::ceil_div(view.groups, 4) * kSwizzleBlockBytes;
    if (const int64_t rows = matrix_rows(); rows != rows_of(shape_))
      view.rows.batches[0] = {quantops::round_up(rows, kSwizzleRows) - rows, rows, Divider64(rows)};
  } else if (layout_ == Layout::kFlatRow) {
    view.group_stride = tensor.element_size();
    view.rows.stride = view.groups * view.group_stride;
  }
  return view;
}

ScalePadding ScaleLayout::padding(const Call& call, const Tensor& tensor, const ScaleView& view,
                                  const RowMask& mask) const {
  if (is_swizzled(layout_)) {
    return ScalePadding::of_swizzled(view, rows_of(shape_).expect_int() / matrix_rows(), matrix_rows(),
                                     mask.is_present() && !mask.fills);
  }
  if (!is_column_major(layout_) || !call.allocates()) return {};
  const int64_t rows = tensor.size(-2), size = tensor.element_size();
  return ScalePadding::of_columns(view.rows.data, tensor.numel() / rows, rows * size,
                                  tensor.stride(-1) * size);
}

}  // namespace quantops::binding
