// Whether a call can use the regular kernels, which have no code for ragged or misaligned chunks.
#pragma once

#include "quantops/jobs.h"

namespace quantops::cuda {

// No access is wider than 16 bytes, so none needs more alignment.
inline bool is_aligned_to(int64_t bytes, Rows rows) {
  return ((reinterpret_cast<int64_t>(rows.data) | rows.stride) & (at_most<int64_t>(bytes, 16) - 1)) == 0;
}

inline bool is_aligned_to(int64_t bytes, const Broadcast& operand) {
  const BatchedRows& rows = operand.rows;
  return !operand.is_per_column || is_aligned_to(bytes, Rows{rows.data, rows.stride | rows.batch_gap});
}

// Rows must be whole multiples of `width` values, and groups of `chunk`. A row's number fits 32 bits.
template <class Sink>
bool is_regular(const Source& source, const Sink& sink, int chunk, int64_t group_size, int64_t width) {
  const bool reads_codes =
      source.producer == Producer::kDequantize || source.producer == Producer::kDequantizeStatic;
  const int input_bytes = !reads_codes ? 16 : source.element == DType::kE2M1 ? chunk / 2 : chunk;
  return source.rows <= UINT32_MAX && source.cols > 0 && source.cols % width == 0 &&
         group_size % chunk == 0 && is_aligned_to(input_bytes, source.x) &&
         is_aligned_to(16, source.second) && is_aligned_to(16, source.sum) &&
         is_aligned_to(16, source.factor) && is_aligned_to(16, source.offset) && sink.is_aligned(chunk);
}

}  // namespace quantops::cuda
