// The arguments that skip rows.
#pragma once

#include "binding/operands.h"

namespace quantops::binding {

inline RowMask as_row_mask(Call& call, const Tensor* expert_ids, int64_t expert_step,
                           const Tensor* row_counts, int64_t batch_rows) {
  RowMask mask;
  mask.fills = call.allocates();
  if (expert_ids != nullptr) {
    mask.expert_ids = dense(call, *expert_ids, Access::kRead).const_data_ptr();
    mask.has_wide_ids = expert_ids->scalar_type() == at::kLong;
    mask.expert_step = Divider64(expert_step);
  }
  if (row_counts != nullptr) {
    mask.row_counts = dense(call, *row_counts, Access::kRead).const_data_ptr();
    mask.has_wide_counts = row_counts->scalar_type() == at::kLong;
    mask.batch_rows = batch_rows;
    mask.batch_divider = Divider64(std::max<int64_t>(batch_rows, 1));
  }
  if (mask.is_present() && !mask.fills) call.preserve_buffers();
  return mask;
}

}  // namespace quantops::binding
