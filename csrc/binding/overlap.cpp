#include "binding/overlap.h"

#include <algorithm>

namespace quantops::binding {
namespace {

int64_t address_of(const at::Tensor& tensor) { return reinterpret_cast<int64_t>(tensor.const_data_ptr()); }

// Bytes from the first element to the end of the last, leaving out steps that are multiples of `pitch`.
int64_t extent_of(const at::Tensor& tensor, int64_t pitch = 0) {
  const int64_t size = tensor.element_size();
  if (pitch == 0 && tensor.is_contiguous()) return tensor.numel() * size;
  int64_t extent = size;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    const int64_t step = tensor.stride(dim) * size;
    if (pitch == 0 || step % pitch != 0) extent += (tensor.size(dim) - 1) * step;
  }
  return extent;
}

// Column slices of one buffer keep to separate parts of each row, and a row is one of their strides.
bool are_separated_by_a_stride_of(const at::Tensor& a, const at::Tensor& b) {
  return std::ranges::any_of(a.strides(), [&](int64_t stride) {
    const int64_t pitch = stride * a.element_size();
    if (pitch == 0) return false;
    const int64_t distance = ((address_of(b) - address_of(a)) % pitch + pitch) % pitch;
    return extent_of(a, pitch) <= distance && distance + extent_of(b, pitch) <= pitch;
  });
}

}  // namespace

bool overlaps_itself(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return false;
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> dims;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1) dims.emplace_back(tensor.stride(dim), tensor.size(dim));
  }
  std::sort(dims.begin(), dims.end());
  int64_t extent = 1;
  for (const auto& [stride, size] : dims) {
    if (stride < extent) return true;
    extent += (size - 1) * stride;
  }
  return false;
}

bool may_overlap(const at::Tensor& a, const at::Tensor& b) {
  if (a.numel() == 0 || b.numel() == 0) return false;
  const int64_t distance = address_of(b) - address_of(a);
  if (distance >= 0 ? distance >= extent_of(a) : -distance >= extent_of(b)) return false;
  return !are_separated_by_a_stride_of(a, b) && !are_separated_by_a_stride_of(b, a);
}

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  if (address_of(a) != address_of(b) || a.dtype() != b.dtype() || a.sizes() != b.sizes()) return false;
  for (int64_t dim = 0; dim < a.dim(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) return false;
  }
  return true;
}

}  // namespace quantops::binding
