// The weights of a group's squared errors in a scale search. Each step here is fixed to the bit.
#pragma once

#include "quantops/bits.h"

namespace quantops {

// Takes a group's weights to between 0 and 1, so that only their ratios matter and no error sum overflows.
struct Importance {
  float unit, inverse;
  bool applies;

  // As integers these are in the order of the weights, and a negative or non-finite one is above all others.
  static QUANTOPS_INLINE uint32_t rank(float weight) { return to_bits(weight + 0.0f); }

  static QUANTOPS_INLINE bool applies_to(uint32_t largest_rank) {
    return largest_rank - 1 < kInfinityBits - 1;
  }

  // `unit` keeps the reciprocal a normal number. That is rounded up, so the largest weight becomes exactly 1.
  static QUANTOPS_INLINE Importance of(uint32_t largest_rank) {
    const bool applies = applies_to(largest_rank);
    const float largest = applies ? from_bits(largest_rank) : 1.0f, unit = largest < 1 ? 0x1p32f : 0x1p-8f;
    return {unit, from_bits(to_bits(1 / (largest * unit)) + 1), applies};
  }

  QUANTOPS_INLINE float relative(float weight) const {
    const float ratio = weight * unit * inverse;
#if defined(__CUDA_ARCH__)
    return applies ? __saturatef(ratio) : 1.0f;
#else
    return applies & (ratio < 1) ? ratio : 1.0f;
#endif
  }
};

}  // namespace quantops
