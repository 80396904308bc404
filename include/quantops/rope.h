// Rotary position embedding: a transform of rows that are the heads of tokens.
#pragma once

#include "quantops/rows.h"

namespace quantops::transforms {

// Columns (i, i + pairs) turn together, or (2i, 2i + 1) if interleaved. Those from 2 * pairs on stay as they
// are.
struct Rope {
  Broadcast cos, sin;   // a row for each token, or with `positions` for each of `table_rows` positions
  Broadcast positions;  // one for each token
  int64_t table_rows = 0;
  int64_t pairs = 0;
  int64_t heads = 0;  // rows for each token
  bool is_interleaved = false;

  // The row of `cos` and `sin` for a token, whose position is at `address`. It is -1 outside the tables.
  QUANTOPS_INLINE int64_t table_row(int64_t token, const char* address) const {
    if (!positions.is_present()) return token;
    const int64_t position = positions.dtype == DType::kInt64 ? *reinterpret_cast<const int64_t*>(address)
                                                              : *reinterpret_cast<const int32_t*>(address);
    return static_cast<uint64_t>(position) < static_cast<uint64_t>(table_rows) ? position : -1;
  }

  template <class Float>  // or a vector of them
  static QUANTOPS_INLINE void rotate(Float& a, Float& b, Float cos, Float sin) {
    const Float first = a * cos - b * sin;
    b = b * cos + a * sin;
    a = first;
  }

  void operands(int, auto& visit) { visit(cos), visit(sin); }
};

}  // namespace quantops::transforms
