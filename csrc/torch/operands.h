// Describes real tensors to the kernels. One that they cannot address in place goes through a copy.
#pragma once

#include "torch/call.h"

namespace quantops::binding {

enum class Access : bool { kRead, kWrite };

DType to_dtype(ScalarType dtype);

// The tensor itself if it is contiguous, and otherwise a copy or a stand-in.
Tensor dense(Call& call, const Tensor& tensor, Access access);

Rows as_rows(Call& call, const Tensor& tensor, Access access);

// A plain read of `x`, with its leading dimensions folded into rows.
Source source_of(Call& call, const Tensor& x);

Broadcast as_broadcast(Call& call, const Tensor& tensor, c10::IntArrayRef shape);

// A tensor of [..., groups] with any strides.
ScaleView as_scales(Call& call, const Tensor& tensor, Access access);

GlobalScale as_global_scale(Call& call, const Tensor* tensor);

// Makes an elementwise source one long row where that is possible, which aligns odd widths.
// `output_width` is the bytes of one row of `output`.
void join_rows(Source& source, Rows output, int64_t output_width, const Broadcast& scale = {},
               const Broadcast& offset = {});

}  // namespace quantops::binding
