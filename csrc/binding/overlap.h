// Whether real tensors share memory. In doubt, they do.
#pragma once

#include <ATen/core/Tensor.h>

namespace quantops::binding {

bool overlaps_itself(const at::Tensor& tensor);
bool may_overlap(const at::Tensor& a, const at::Tensor& b);
bool is_same_view(const at::Tensor& a, const at::Tensor& b);

}  // namespace quantops::binding
