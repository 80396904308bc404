// The arguments that skip rows.
#pragma once

#include "binding/operands.h"
#include "binding/registration.h"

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
void check_row_counts(const Call& call, const Tensor* row_counts, const Tensor& x,
                      std::string_view name = "row_counts", std::string_view x_name = "x");

// SGLang's description of rows that were sorted by expert and padded.
struct SortedRows {
  static constexpr const char* kKeywords =
      "Tensor? sorted_token_ids=None, Tensor? num_tokens_post_padded=None, SymInt num_valid_tokens=0";

  static SortedRows unbox(ArgumentReader& reader) {
    return {reader.keyword<const Tensor*>(), reader.keyword<const Tensor*>(), reader.keyword<SymInt>()};
  }

  void check(const Call& call, const Tensor& x) const;

  const Tensor* token_ids = nullptr;
  const Tensor* used_rows = nullptr;
  SymInt tokens = 0;
};

RowMask as_row_mask(Call& call, const Skipping& skipping);
// For `x` of [experts, rows, width], if there are counts.
RowMask as_row_mask(Call& call, const Tensor* row_counts, const Tensor& x);

}  // namespace quantops::binding
