#include "binding/row_mask.h"

#include "binding/checks.h"

namespace quantops::binding {
namespace {

Integers as_integers(Call& call, const Tensor* tensor) {
  if (tensor == nullptr) return {};
  return {dense(call, *tensor, Access::kRead).const_data_ptr(), tensor->scalar_type() == at::kLong};
}

}  // namespace

void check_ids(const Call& call, std::string_view name, const Tensor& ids, const Tensor& x, int64_t step) {
  check_integers(call, name, ids);
  const SymInt rows = rows_of(x.sym_sizes()), count = ids.sym_numel(), needed = ceil_div(rows, step);
  // torch.export can prove the product but not the quotient, and only real sizes can overflow it.
  if (!holds(rows.is_symbolic() ? (count * step).sym_ge(rows) : count.sym_ge(needed)))
    call.fail("expected ", name, " to have ", needed, " or more elements, got ", count);
}

void check_row_counts(const Call& call, const Tensor* row_counts, const Tensor& x, std::string_view name,
                      std::string_view x_name) {
  if (row_counts == nullptr) return;
  check_integers(call, name, *row_counts);
  if (x.dim() != 3)
    call.fail("expected ", x_name, " to be [experts, rows, width] with ", name, ", got shape ",
              x.sym_sizes());
  check_shape(call, name, *row_counts, {x.sym_size(0)});
}

void SortedRows::check(const Call& call, const Tensor& x) const {
  check_ids(call, "sorted_token_ids", *token_ids, x, 1);
  if (used_rows == nullptr)
    call.fail("expected num_tokens_post_padded to be a tensor with sorted_token_ids, got None");
  check_integers(call, "num_tokens_post_padded", *used_rows);
  if (!holds(used_rows->sym_numel().sym_eq(1)))
    call.fail("expected num_tokens_post_padded to have 1 element, got shape ", used_rows->sym_sizes());
}

RowMask as_row_mask(Call& call, const Skipping& skipping) {
  const RowMask mask = {.expert_ids = as_integers(call, skipping.expert_ids),
                        .expert_step = Divider64(skipping.expert_step),
                        .row_counts = as_integers(call, skipping.row_counts),
                        .batch_divider = Divider64(std::max<int64_t>(skipping.batch_rows, 1)),
                        .batch_rows = skipping.batch_rows,
                        .token_ids = as_integers(call, skipping.token_ids),
                        .tokens = static_cast<uint64_t>(std::max<int64_t>(skipping.tokens, 0)),
                        .used_rows = as_integers(call, skipping.used_rows),
                        .fills = call.allocates()};
  if (mask.is_present() && !mask.fills) call.preserve_buffers();
  return mask;
}

RowMask as_row_mask(Call& call, const Tensor* row_counts, const Tensor& x) {
  if (row_counts == nullptr) return {};
  return as_row_mask(call, {.row_counts = row_counts, .batch_rows = x.size(-2)});
}

}  // namespace quantops::binding
