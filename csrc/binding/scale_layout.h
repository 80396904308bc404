// The shapes and strides of the scale layouts.
#pragma once

#include "binding/operands.h"

namespace quantops::binding {

enum class Layout {
  kRow,
  kColumn,
  kColumnTma,
  kPackedTma,
  kSwizzled,
  kSwizzledBatched,
  kFlatRow,
  kPackedRow,
  kOneForEachRow
};

constexpr bool is_swizzled(Layout layout) {
  return layout == Layout::kSwizzled || layout == Layout::kSwizzledBatched;
}
std::string_view name_of(Layout layout);

// Scales for rows of `shape`, whose last size is the number of groups.
class ScaleLayout {
 public:
  // The last three layouts have no name: they are forms that other libraries and checkpoints use.
  static Layout parse(const Call& call, std::string_view name, std::string_view argument = "layout");

  ScaleLayout(const Call& call, Layout layout, Shape shape);

  Shape tensor_shape() const;
  const Tensor& declare_result(Call& call, ScalarType dtype) const;
  ScaleView view(Call& call, const Tensor& tensor, Access access) const;
  // What to zero in a result. The gaps between columns are no part of a caller's buffer.
  ScalePadding padding(const Call& call, const Tensor& tensor, const ScaleView& view,
                       const RowMask& mask) const;

 private:
  // The rows that are swizzled together.
  int64_t matrix_rows() const;

  Layout layout_;
  Shape shape_;
};

}  // namespace quantops::binding
