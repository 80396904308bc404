// The arguments that skip rows.
#pragma once

#include "binding/operands.h"

namespace quantops::binding {

// Those that are given have been checked.
struct Skipping {
  const Tensor* expert_ids = nullptr;
  int64_t expert_step = 1;
  const Tensor* row_counts = nullptr;
  int64_t batch_rows = 0;
  const Tensor* token_ids = nullptr;
  int64_t tokens = 0;
  const Tensor* used_rows = nullptr;
};

// At least one id for each `step` rows of `x`.
void check_ids(const Call& call, std::string_view name, const Tensor& ids, const Tensor& x, int64_t step);
void check_row_counts(const Call& call, const Tensor* row_counts, const Tensor& x);

RowMask as_row_mask(Call& call, const Skipping& skipping);
// For `x` of [experts, rows, width], if there are counts.
RowMask as_row_mask(Call& call, const Tensor* row_counts, const Tensor& x);

}  // namespace quantops::binding
