// Describes real tensors to the kernels. One that they cannot address in place goes through a copy.
#pragma once

#include "binding/call.h"

namespace quantops::binding {

enum class Access : bool { kRead, kWrite };

DType to_dtype(ScalarType dtype);

// A job over the values of this tensor, with its leading dimensions folded into rows and no stages yet.
Job job_over(const Tensor& values);
// The same, with a plain load for its producer.
Job load_of(Call& call, const Tensor& x);
// Gives the job a quantizing sink, whose operands are left to the caller.
sinks::Quantize& quantize_to(Job& job, const FormatSpec& format, const ScaleOptions& options);

// The tensor itself if it is contiguous, and otherwise a copy or a stand-in.
Tensor dense(Call& call, const Tensor& tensor, Access access);

Rows as_rows(Call& call, const Tensor& tensor, Access access);

Broadcast as_broadcast(Call& call, const Tensor& tensor, c10::IntArrayRef shape);

// A tensor whose elements all rows share: one for each column, or a single one.
Broadcast as_one_row(Call& call, const Tensor& tensor);

// A tensor of [..., groups] with any strides.
ScaleView as_scales(Call& call, const Tensor& tensor, Access access);

// For the rows of a tensor of this shape.
GlobalScale as_global_scale(Call& call, const Tensor* tensor, c10::IntArrayRef shape);

// Elementwise work can take the dimensions in any order. Taking them in the result's spares it a copy, and
// the inputs too where they are laid out alike.
class Elementwise {
 public:
  Elementwise(Call& call, const Tensor& result);

  Job job(ScalarType dtype) const;
  Rows input(const Tensor& tensor) const;
  Broadcast side_input(const Tensor& tensor) const;
  Rows output() const;

 private:
  Tensor in_order(const Tensor& tensor) const;

  Call& call_;
  c10::DimVector order_;  // empty for the order that they have
  Tensor result_;
};

}  // namespace quantops::binding
