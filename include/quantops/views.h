// How kernels address their operands. Leading dimensions are folded into rows; strides are in bytes.
#pragma once

#include "quantops/divider.h"
#include "quantops/number_type.h"

namespace quantops {

// Rows of adjacent elements, at any alignment.
struct Rows {
  char* data = nullptr;
  int64_t stride = 0;

  template <class Type>
  QUANTOPS_INLINE char* at(int64_t row, int64_t col) const {
    return data + row * stride + byte_offset<Type>(col);
  }
};

// Row starts that are evenly spaced within each batch.
struct BatchedRows {
  char* data = nullptr;
  int64_t stride = 0;
  int64_t batch_gap = 0;  // the batch stride, less what its rows cover
  Divider64 batch_rows;

  QUANTOPS_INLINE char* at(int64_t row) const {
    char* start = data + row * stride;
    if (batch_gap != 0) start += static_cast<int64_t>(batch_rows.divide(row)) * batch_gap;
    return start;
  }
};

// A side operand, such as a gate, weight or static scale: one value for a row, or one for each column.
struct Broadcast {
  BatchedRows rows;
  DType dtype = DType::kF32;
  bool is_per_column = false;

  QUANTOPS_INLINE bool is_present() const { return rows.data != nullptr; }
};

// NVFP4's global scale: one float32, one for each row, or absent.
struct GlobalScale {
  Rows values;

  QUANTOPS_INLINE float at(int64_t row) const {
    return values.data ? *reinterpret_cast<const float*>(values.data + row * values.stride) : 1.0f;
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
