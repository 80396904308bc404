#include "binding/operands.h"

#include <c10/util/accumulate.h>

#include <numeric>

namespace quantops::binding {
namespace {

char* data_of(const Tensor& tensor, Access access) {
  // Asking for a writable pointer would copy a lazily cloned input.
  if (access == Access::kWrite) return static_cast<char*>(tensor.mutable_data_ptr());
  return const_cast<char*>(static_cast<const char*>(tensor.const_data_ptr()));
}

// Folds dimensions into rows, if this many strides can describe them.
template <int Strides>
std::optional<StridedRows<Strides>> fold(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                                         int64_t element_size) {
  StridedRows<Strides> rows;
  int used = 0;
  int64_t count = 1,
          next_stride = 0;  // of the rows folded so far, and of a dimension that would continue them
  for (int dim = static_cast<int>(sizes.size()) - 1; dim >= 0; --dim) {
    if (sizes[dim] <= 1) continue;
    const int64_t stride = strides[dim] * element_size;
    if (count == 1) {
      rows.stride = stride;
    } else if (stride != next_stride) {
      if (used == Strides - 1) return std::nullopt;
      rows.batches[used++] = {stride - next_stride, count, Divider64(count)};
    }
    count *= sizes[dim];
    next_stride = stride * sizes[dim];
  }
  return rows;
}

c10::IntArrayRef all_but_last(c10::IntArrayRef values) {
  return values.empty() ? values : values.slice(0, values.size() - 1);
}

template <int Strides>
std::optional<StridedRows<Strides>> fold_rows(const Tensor& tensor) {
  if (tensor.is_neg()) return std::nullopt;
  return fold<Strides>(all_but_last(tensor.sizes()), all_but_last(tensor.strides()), tensor.element_size());
}

int64_t width_of(const Tensor& tensor) { return tensor.dim() == 0 ? 1 : tensor.sizes().back(); }

int64_t column_stride_of(const Tensor& tensor) { return width_of(tensor) > 1 ? tensor.strides().back() : 0; }

// Sees the tensor as column-major matrices, whose rows are the dimensions that are adjacent in memory and
// whose columns are all that come after. Torch's own copy of those is several times slower.
std::optional<Job> as_transposition(const Tensor& tensor) {
  constexpr int64_t kShortestSide = 16;
  if (tensor.is_neg() || tensor.element_size() > 4) return std::nullopt;
  c10::DimVector sizes(tensor.sizes());
  int64_t dim = tensor.dim() - 1, matrix_rows = 1, cols = 1;
  for (; dim >= 0 && (sizes[dim] == 1 || tensor.stride(dim) != 1); --dim) cols *= sizes[dim];
  for (; dim >= 0 && tensor.stride(dim) == matrix_rows; --dim) matrix_rows *= std::exchange(sizes[dim], 1);
  std::optional<Rows> columns = fold<3>(sizes, tensor.strides(), tensor.element_size());
  if (!columns || std::min(matrix_rows, cols) < kShortestSide || tensor.numel() == 0) return std::nullopt;
  columns->data = data_of(tensor, Access::kRead);
  // Only the size of an element matters.
  const DType dtype = tensor.element_size() == 1   ? DType::kUInt8
                      : tensor.element_size() == 2 ? DType::kBF16
                                                   : DType::kF32;
  return Job{dtype, tensor.numel() / cols, cols, {}, producers::Transpose{*columns, matrix_rows}, {}};
}

Tensor copy_of(Call& call, const Tensor& tensor, Access access) {
  if (call.is_logging) {
    call.log(c10::str(
        "copy: ", call.name_of(tensor), ", of shape ", tensor.sizes(), " and strides ", tensor.strides(),
        access == Access::kWrite ? ", is written through a contiguous tensor" : ", is made contiguous"));
  }
  if (access == Access::kWrite) return call.stage(tensor);
  if (std::optional<Job> job = as_transposition(tensor)) {
    const Tensor copy = call.temporary(tensor.sym_sizes(), tensor.scalar_type());
    job->sink = sinks::Store{{data_of(copy, Access::kWrite), job->cols * tensor.element_size(), {}}};
    call.run(*job);
    return copy;
  }
  const bool is_byte = tensor.element_size() == 1 && !tensor.is_neg();
  const Tensor copy = (is_byte ? tensor.view(at::kByte) : tensor).clone(at::MemoryFormat::Contiguous);
  return call.keep(copy.view(tensor.scalar_type()));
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
    case at::kLong:
      return DType::kInt64;
    default:
      throw std::logic_error("a dtype passed the checks that no kernel takes");
  }
}

Tensor dense(Call& call, const Tensor& tensor, Access access) {
  return tensor.is_contiguous() && !tensor.is_neg() ? tensor : copy_of(call, tensor, access);
}

Rows as_rows(Call& call, const Tensor& tensor, Access access) {
  if (tensor.numel() == 0) return {};
  std::optional<Rows> rows = fold_rows<3>(tensor);
  if (!rows || (width_of(tensor) > 1 && column_stride_of(tensor) != 1))
    return as_rows(call, copy_of(call, tensor, access), access);
  rows->data = data_of(tensor, access);
  return *rows;
}

Job job_over(const Tensor& values) {
  Job job;
  // Codes stand for values of another type, which the operator sets.
  if (values.element_size() > 1) job.dtype = to_dtype(values.scalar_type());
  job.rows = c10::multiply_integers(all_but_last(values.sizes()));
  job.cols = width_of(values);
  return job;
}

Job load_of(Call& call, const Tensor& x) {
  Job job = job_over(x);
  job.producer = producers::Load{as_rows(call, x, Access::kRead)};
  return job;
}

sinks::Quantize& quantize_to(Job& job, const FormatSpec& format, const ScaleOptions& options) {
  auto& sink = job.sink.emplace<sinks::Quantize>();
  sink.format = format.id;
  sink.options = options;
  return sink;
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
  std::optional<SideRows> rows = fold<2>(all_but_last(shape), all_but_last(strides), tensor.element_size());
  if (!rows) {
    const Tensor expanded = column_stride == 0 ? tensor.expand(shape).narrow(-1, 0, 1) : tensor.expand(shape);
    return as_broadcast(call, copy_of(call, expanded, Access::kRead), shape);
  }
  rows->data = data_of(tensor, Access::kRead);
  return {*rows, to_dtype(tensor.scalar_type()), column_stride == 1};
}

Broadcast as_one_row(Call& call, const Tensor& tensor) {
  return {{data_of(dense(call, tensor, Access::kRead), Access::kRead), 0, {}},
          to_dtype(tensor.scalar_type()),
          tensor.numel() > 1};
}

ScaleView as_scales(Call& call, const Tensor& tensor, Access access) {
  std::optional<SideRows> rows = fold_rows<2>(tensor);
  if (!rows) return as_scales(call, copy_of(call, tensor, access), access);
  rows->data = data_of(tensor, access);
  const DType dtype = tensor.scalar_type() == at::kByte ? DType::kE8M0 : to_dtype(tensor.scalar_type());
  return {*rows, column_stride_of(tensor) * tensor.element_size(), width_of(tensor), dtype,
          Packing::kStrided};
}

GlobalScale as_global_scale(Call& call, const Tensor* tensor, c10::IntArrayRef shape) {
  if (tensor == nullptr) return {};
  const int64_t count = tensor->numel();
  if (count == 1 || count == c10::multiply_integers(all_but_last(shape))) {
    const int64_t stride = count == 1 ? 0 : sizeof(float);
    return {{data_of(dense(call, *tensor, Access::kRead), Access::kRead), stride, {}}};
  }
  return {as_broadcast(call, *tensor, shape).rows};
}

Elementwise::Elementwise(Call& call, const Tensor& result) : call_(call), result_(result) {
  if (result.is_contiguous() || column_stride_of(result) == 1) return;
  order_.resize(result.dim());
  std::iota(order_.begin(), order_.end(), 0);
  const auto stride = [&](int64_t dim) { return result.size(dim) == 1 ? INT64_MAX : result.stride(dim); };
  std::stable_sort(order_.begin(), order_.end(), [&](int64_t a, int64_t b) { return stride(a) > stride(b); });
  result_ = result.permute(order_);
}

Tensor Elementwise::in_order(const Tensor& tensor) const {
  if (order_.empty()) return tensor;
  return tensor.dim() < result_.dim() ? in_order(tensor.unsqueeze(0)) : tensor.permute(order_);
}

Job Elementwise::job(ScalarType dtype) const {
  Job job = job_over(result_);
  job.dtype = to_dtype(dtype);
  return job;
}

Rows Elementwise::input(const Tensor& tensor) const {
  return as_rows(call_, in_order(tensor), Access::kRead);
}

Broadcast Elementwise::side_input(const Tensor& tensor) const {
  return as_broadcast(call_, in_order(tensor), result_.sizes());
}

Rows Elementwise::output() const { return as_rows(call_, result_, Access::kWrite); }

}  // namespace quantops::binding
