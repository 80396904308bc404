// INT4's rule that tries several scales for a group, and keeps the one with the least squared error.
//
// Every device has to choose alike, so each step here is fixed to the bit. Squared errors are added in runs
// of kSearchRun. Run j joins sum j % kSums, and those sums are added in a balanced tree.
#pragma once

#include "quantops/scale_search.h"

namespace quantops {

// A scale and its reciprocal, for values that were multiplied by the search's unit.
struct Int4Candidate {
  float scale, inverse;

  static QUANTOPS_INLINE Int4Candidate of(float scale) { return {scale, 1 / scale}; }

  QUANTOPS_INLINE float add_error(float sum, float value, float weight) const {
    const float error = __builtin_fmaf(-UInt4::nearest(value * inverse), scale, value);
    return __builtin_fmaf(error * weight, error, sum);
  }
};

struct Int4Search {
  static constexpr int kCandidates = 9, kSums = 32;

  // Number 0 is the exact rule's scale, and the others follow from the smallest on. The first wins a tie.
  static QUANTOPS_INLINE Scale scale(int number, Range range, DType dtype) {
    const int steps_down = number == 0 ? 0 : kCandidates - number;
    return Int4Rule::shrunk(range, 1 - static_cast<float>(steps_down) / 32, dtype);
  }

  // The power of two that takes the exact rule's scale to [1, 2), where no square overflows.
  static QUANTOPS_INLINE float unit(Range range, DType dtype) {
    return from_bits(to_bits(0x1p127f) - (to_bits(scale(0, range, dtype).value) & kInfinityBits));
  }
};

}  // namespace quantops
