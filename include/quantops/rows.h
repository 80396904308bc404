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

// NVFP4's global scale: one float32, one for each row, or absent.
struct GlobalScale {
  const char* data = nullptr;
  int64_t stride = 0;

  QUANTOPS_INLINE const char* address(int64_t row) const { return data + row * stride; }
  QUANTOPS_INLINE float at(int64_t row) const {
    return data ? *reinterpret_cast<const float*>(address(row)) : 1.0f;
  }
};

// Which rows of a mixture-of-experts buffer are in use.
struct RowMask {
  const void* expert_ids = nullptr;  // -1 skips `expert_step` rows
  const void* row_counts = nullptr;  // how many of each batch's rows are used
  Divider64 expert_step;
  Divider64 batch_divider;
  int64_t batch_rows = 0;
  bool has_wide_ids = false;
  bool has_wide_counts = false;
  // Skipped rows get zero bytes, and `skipped_scale` for scales. Otherwise they are left alone.
  bool fills = false;
  uint32_t skipped_scale = 0;

  QUANTOPS_INLINE bool is_present() const { return expert_ids != nullptr || row_counts != nullptr; }

  QUANTOPS_INLINE bool skips(int64_t row) const {
    if (expert_ids && read(expert_ids, has_wide_ids, expert_step.divide(row)) == -1) return true;
    if (!row_counts) return false;
    const int64_t batch = batch_divider.divide(row);
    return row - batch * batch_rows >= read(row_counts, has_wide_counts, batch);
  }

 private:
  static QUANTOPS_INLINE int64_t read(const void* values, bool is_wide, int64_t index) {
    return is_wide ? static_cast<const int64_t*>(values)[index] : static_cast<const int32_t*>(values)[index];
  }
};

}  // namespace quantops
