// The operands of `linear` and `expert_linear`.
#pragma once

#include "binding/stored.h"

namespace quantops::binding {

void check_columns(const Call& call, const Tensor& x, const Tensor& q, const FormatSpec& format);
Stored checked_weights(const Call& call, const Tensor& q, const Tensor& scale, const Stored::Groups& groups,
                       int64_t tile_rows);

// The kernels read x with one stride, and on CUDA in aligned chunks. It is small beside the weights.
DenseRows as_tokens(Call& call, const Tensor& x);

// The weights of all experts, as [E, N, ...].
class StackedWeights {
 public:
  // This checks its arguments.
  StackedWeights(const Call& call, const Tensor& q, const Tensor& scale, Stored::Groups groups,
                 int64_t tile_rows);
  StackedWeights(const StackedWeights&) = delete;

  const Stored& stored() const { return *stored_; }
  // Fills in the first expert's weights, and the strides to the others'.
  void describe(Call& call, GroupedGemm& grouped) const;

 private:
  const Tensor& q_;
  Tensor scale_, zero_point_;
  std::optional<Stored> stored_;
};

}  // namespace quantops::binding
