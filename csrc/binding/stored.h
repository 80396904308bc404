// Codes and scales as quantizers and checkpoints store them, in whichever dtypes and shapes hold the same
// values.
#pragma once

#include "binding/formats.h"
#include "binding/scale_layout.h"

namespace quantops::binding {

void check_zero_point(const Call& call, const FormatSpec& format, const Tensor* zero_point,
                      const Tensor& scale);

class Stored {
 public:
  struct Groups {
    std::string_view format;
    std::optional<int64_t> size;
    std::optional<std::string_view> layout;
    const Tensor* global_scale = nullptr;
    const Tensor* zero_point = nullptr;
  };

  // These check their arguments.
  Stored(const Call& call, const Tensor& q, const Tensor& scale, const Groups& groups);
  // FP8 with a scale for each tile of the last two dimensions.
  Stored(const Call& call, const Tensor& q, const Tensor& scale, int64_t tile_rows, int64_t tile_cols);

  // Of the decoded values.
  const Shape& shape() const { return shape_; }
  int64_t group_size() const { return tile_cols_; }
  QuantizedRows rows(Call& call) const;
  // Declares the result, and decodes into it.
  void decode(Call& call, ScalarType dtype) const;

  // The scales as [..., groups], with float32 values or one byte each.
  Tensor scales_by_row() const;

 private:
  const Tensor &q_, &scale_;
  const Tensor *global_scale_ = nullptr, *zero_point_ = nullptr;
  DType element_, scale_type_;
  Shape shape_, scale_shape_;
  Layout layout_ = Layout::kRow;
  int64_t tile_rows_ = 1, tile_cols_;
  bool has_one_scale_ = false;
};

}  // namespace quantops::binding
