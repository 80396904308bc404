// The row map: which memory each row of a job lies in, and whether the row is skipped.
// Leading dimensions are folded into rows, whose elements are adjacent. Strides are in bytes.
#pragma once

#include "quantops/divider.h"
#include "quantops/number_type.h"

namespace quantops {

// A break in the spacing of rows: after every `rows` of them, the address moves on by `gap` more.
struct Batches {
  int64_t gap = 0;
  int64_t rows = 0;
  Divider64 by_rows;

  QUANTOPS_INLINE int64_t offset(int64_t row) const {
    return static_cast<int64_t>(by_rows.divide(row)) * gap;
  }
};

// Stands for a row and the others of its batch, which one stride reaches.
struct BatchOf {
  int64_t row;
};

// Rows that up to `Strides` strides describe, at any alignment. The batches in use come first.
template <int Strides>
struct StridedRows {
  char* data = nullptr;
  int64_t stride = 0;
  Batches batches[Strides - 1];

  QUANTOPS_INLINE bool is_dense() const { return batches[0].gap == 0; }

  QUANTOPS_INLINE char* at(int64_t row) const { return with_gaps(data + row * stride, row); }

  template <class Type>
  QUANTOPS_INLINE char* at(int64_t row, int64_t col) const {
    return at(row) + byte_offset<Type>(col);
  }

  // Works out where a row starts, once. Afterwards only this row may be addressed.
  QUANTOPS_INLINE void pin(int64_t row) { data = at(row), stride = 0, batches[0].gap = 0; }
  QUANTOPS_INLINE void pin(BatchOf batch) { data = with_gaps(data, batch.row), batches[0].gap = 0; }

 private:
  QUANTOPS_INLINE char* with_gaps(char* address, int64_t row) const {
    for (const Batches& each : batches) {
      if (each.gap == 0) break;
      address += each.offset(row);
    }
    return address;
  }
};

// Values and codes. Three strides cover a slice or a transposition of [batch, heads, tokens, width].
using Rows = StridedRows<3>;
// Scales, gates and the like.
using SideRows = StridedRows<2>;

// Rows that one stride describes, for kernels with no code for more.
struct DenseRows {
  char* data;
  int64_t stride;

  explicit DenseRows(const Rows& rows) : data(rows.data), stride(rows.stride) {}

  template <class Type>
  QUANTOPS_INLINE char* at(int64_t row, int64_t col) const {
    return data + row * stride + byte_offset<Type>(col);
  }
};

// A side operand, such as a gate or a static scale: one value for a row, or one for each column.
struct Broadcast {
  SideRows rows;
  DType dtype = DType::kF32;
  bool is_per_column = false;

  QUANTOPS_INLINE bool is_present() const { return rows.data != nullptr; }
};

// NVFP4's global scale: a float32 for each row, which rows may share, or absent.
struct GlobalScale {
  SideRows rows;

  QUANTOPS_INLINE bool is_present() const { return rows.data != nullptr; }

  QUANTOPS_INLINE float at(int64_t row) const {
    const bool is_shared = (rows.stride | rows.batches[0].gap) == 0;
    const char* address = __builtin_expect(is_shared, 1) ? rows.data : rows.at(row);
    return is_present() ? *reinterpret_cast<const float*>(address) : 1.0f;
  }
};

// A contiguous tensor of int32 or int64, or absent.
struct Integers {
  const void* data = nullptr;
  bool is_wide = false;

  QUANTOPS_INLINE bool is_present() const { return data != nullptr; }

  QUANTOPS_INLINE int64_t operator[](int64_t index) const {
    return is_wide ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
  }
};

// Which rows of a mixture-of-experts buffer are in use.
struct RowMask {
  Integers expert_ids;  // -1 skips `expert_step` rows
  Divider64 expert_step;
  Integers row_counts;  // how many of each batch's rows are used
  Divider64 batch_divider;
  int64_t batch_rows = 0;
  Integers token_ids;  // one for each row, which is skipped unless that is one of `tokens`
  uint64_t tokens = 0;
  Integers used_rows;  // with token ids: one count for the whole buffer
  // Skipped rows get zero bytes, and `skipped_scale` for scales. Otherwise they are left alone.
  bool fills = false;
  uint32_t skipped_scale = 0;

  QUANTOPS_INLINE bool has_ids() const { return expert_ids.is_present() || token_ids.is_present(); }
  QUANTOPS_INLINE bool is_present() const { return has_ids() || row_counts.is_present(); }

  QUANTOPS_INLINE bool skips(int64_t row) const {
    if (expert_ids.is_present() && expert_ids[expert_step.divide(row)] == -1) return true;
    if (token_ids.is_present())
      return static_cast<uint64_t>(token_ids[row]) >= tokens ||
             (used_rows.is_present() && row >= used_rows[0]);
    if (!row_counts.is_present()) return false;
    const int64_t batch = batch_divider.divide(row);
    return row - batch * batch_rows >= row_counts[batch];
  }
};

}  // namespace quantops
