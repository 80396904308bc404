#include "torch/operands.h"

#include <c10/util/accumulate.h>

namespace quantops::binding {
namespace {

char* data_of(const Tensor& tensor, Access access) {
  // Asking for a writable pointer would copy a lazily cloned input.
  if (access == Access::kWrite) return static_cast<char*>(tensor.mutable_data_ptr());
  return const_cast<char*>(static_cast<const char*>(tensor.const_data_ptr()));
}

Tensor copy_of(Call& call, const Tensor& tensor, Access access) {
  if (access == Access::kWrite) return call.stage(tensor);
  const bool is_byte = tensor.element_size() == 1 && !tensor.is_neg();
  const Tensor copy = (is_byte ? tensor.view(at::kByte) : tensor).clone(at::MemoryFormat::Contiguous);
  return call.keep(copy.view(tensor.scalar_type()));
}

// Folds all dimensions but the last, if two strides can describe them.
std::optional<BatchedRows> fold_rows(c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t element_size) {
  struct Level {
    int64_t size = 1, stride = 0;
  } levels[2];
  int count = 0;
  for (int dim = static_cast<int>(sizes.size()) - 2; dim >= 0; --dim) {
    if (sizes[dim] <= 1) continue;
    const int64_t stride = strides[dim] * element_size;
    if (count > 0 && stride == levels[count - 1].size * levels[count - 1].stride) {
      levels[count - 1].size *= sizes[dim];
    } else if (count < 2) {
      levels[count++] = {sizes[dim], stride};
    } else {
      return std::nullopt;
    }
  }
  BatchedRows rows;
  rows.stride = levels[0].stride;
  if (count == 2) {
    rows.batch_gap = levels[1].stride - levels[0].size * levels[0].stride;
    rows.batch_rows = Divider64(levels[0].size);
  }
  return rows;
}

std::optional<BatchedRows> fold_rows(const Tensor& tensor) {
  if (tensor.is_neg()) return std::nullopt;
  return fold_rows(tensor.sizes(), tensor.strides(), tensor.element_size());
}

int64_t width_of(const Tensor& tensor) { return tensor.dim() == 0 ? 1 : tensor.sizes().back(); }

int64_t column_stride_of(const Tensor& tensor) { return width_of(tensor) > 1 ? tensor.strides().back() : 0; }

// Whether an operand still addresses the right values once all rows are one.
bool survives_joining(const Broadcast& operand, int64_t cols) {
  if (!operand.is_present()) return true;
  return operand.rows.batch_gap == 0 &&
         operand.rows.stride == (operand.is_per_column ? cols * bytes_of(operand.dtype) : 0);
}

}  // namespace

DType to_dtype(ScalarType dtype) {
  switch (dtype) {
    case at::kFloat:
      return DType::kF32;
    case at::kHalf:
      return DType::kF16;
    case at::kBFloat16:
      return DType::kBF16;
    case at::kFloat8_e4m3fn:
      return DType::kE4M3;
    case at::kFloat8_e5m2:
      return DType::kE5M2;
    case at::kFloat8_e8m0fnu:
      return DType::kE8M0;
    case at::kChar:
      return DType::kInt8;
    case at::kByte:
      return DType::kUInt8;
    case at::kInt:
      return DType::kInt32;
    default:
      throw std::logic_error("a dtype passed the checks that no kernel takes");
  }
}

Tensor dense(Call& call, const Tensor& tensor, Access access) {
  return tensor.is_contiguous() && !tensor.is_neg() ? tensor : copy_of(call, tensor, access);
}

Rows as_rows(Call& call, const Tensor& tensor, Access access) {
  if (tensor.numel() == 0) return {};
  const std::optional<BatchedRows> rows = fold_rows(tensor);
  if (rows && rows->batch_gap == 0 && (width_of(tensor) == 1 || column_stride_of(tensor) == 1)) {
    return {data_of(tensor, access), rows->stride};
  }
  return as_rows(call, copy_of(call, tensor, access), access);
}

Source source_of(Call& call, const Tensor& x) {
  Source source;
  if (x.scalar_type() != at::kFloat4_e2m1fn_x2) source.dtype = to_dtype(x.scalar_type());
  source.rows = x.dim() == 0 ? 1 : c10::multiply_integers(x.sizes().slice(0, x.dim() - 1));
  source.cols = width_of(x);
  source.x = as_rows(call, x, Access::kRead);
  return source;
}

Broadcast as_broadcast(Call& call, const Tensor& tensor, c10::IntArrayRef shape) {
  c10::DimVector strides(shape);
  std::ranges::fill(strides, 0);
  for (size_t i = 1; i <= std::min<size_t>(shape.size(), tensor.dim()); ++i) {
    if (tensor.sizes()[tensor.dim() - i] > 1) strides[shape.size() - i] = tensor.strides()[tensor.dim() - i];
  }
  const int64_t column_stride = column_stride_of(tensor);
  if (tensor.is_neg() || column_stride > 1)
    return as_broadcast(call, copy_of(call, tensor, Access::kRead), shape);
  std::optional<BatchedRows> rows = fold_rows(shape, strides, tensor.element_size());
  if (!rows) {
    const Tensor expanded = column_stride == 0 ? tensor.expand(shape).narrow(-1, 0, 1) : tensor.expand(shape);
    return as_broadcast(call, copy_of(call, expanded, Access::kRead), shape);
  }
  rows->data = data_of(tensor, Access::kRead);
  return {*rows, to_dtype(tensor.scalar_type()), column_stride == 1};
}

ScaleView as_scales(Call& call, const Tensor& tensor, Access access) {
  std::optional<BatchedRows> rows = fold_rows(tensor);
  if (!rows) return as_scales(call, copy_of(call, tensor, access), access);
  rows->data = data_of(tensor, access);
  const DType dtype = tensor.scalar_type() == at::kByte ? DType::kE8M0 : to_dtype(tensor.scalar_type());
  return {*rows, column_stride_of(tensor) * tensor.element_size(), width_of(tensor), dtype,
          Packing::kStrided};
}

GlobalScale as_global_scale(Call& call, const Tensor* tensor) {
  if (tensor == nullptr) return {};
  const int64_t stride = tensor->numel() == 1 ? 0 : sizeof(float);
  return {{data_of(dense(call, *tensor, Access::kRead), Access::kRead), stride}};
}

void join_rows(Source& source, Rows output, int64_t output_width, const Broadcast& scale,
               const Broadcast& offset) {
  const bool reads_codes = source.producer == Producer::kDequantizeStatic;
  const int64_t input_width = source.cols * (reads_codes ? 1 : bytes_of(source.dtype));
  if (source.x.stride != input_width || output.stride != output_width) return;
  if (source.second.data != nullptr && source.second.stride != input_width) return;
  for (const Broadcast& operand : {source.factor, source.offset, scale, offset}) {
    if (!survives_joining(operand, source.cols)) return;
  }
  source.cols *= std::exchange(source.rows, 1);
}

}  // namespace quantops::binding
