// Measuring a group and dividing it by its scale.
#pragma once

#include "cpu/loops/loops.h"

namespace quantops::cpu::QUANTOPS_ISA {

template <class Format>
QUANTOPS_INLINE Range range_of(const float* values, int64_t count) {
  if constexpr (Format::Rule::kHasOffset) {
    // As integers, the signed maximum is the largest positive value and the unsigned one the most negative.
    int32_t positive = 0;
    uint32_t negative = ~kMagnitudeMask;
    for (int64_t i = 0; i < count; ++i) {
      positive = at_least(positive, static_cast<int32_t>(to_bits(values[i])));
      negative = at_least(negative, to_bits(values[i]));
    }
    return {static_cast<uint32_t>(positive), negative & kMagnitudeMask};
  } else {
    uint32_t largest = 0;
#pragma GCC unroll 4  // unrolled whole, a short group's loop would stay scalar
    for (int64_t i = 0; i < count; ++i) largest = at_least(largest, to_bits(values[i]) & kMagnitudeMask);
    return {largest, 0};
  }
}

// One array for each field, so that loops over scales vectorise.
template <int Count>
class Scales {
 public:
  QUANTOPS_INLINE void set(int64_t i, const Scale& scale) {
    values_[i] = scale.value, offsets_[i] = scale.offset;
    stored_[i] = scale.stored, is_usable_[i] = scale.is_usable;
  }

  QUANTOPS_INLINE Scale operator[](int64_t i) const {
    return {values_[i], stored_[i], is_usable_[i] != 0, offsets_[i]};
  }

 private:
  float values_[Count], offsets_[Count];
  uint32_t stored_[Count], is_usable_[Count];
};

// The value to cast. Every element casts +0 to a zero byte.
template <class Format>
QUANTOPS_INLINE float scaled(float value, const Scale& scale) {
  if constexpr (Format::Rule::kIsAlwaysPowerOfTwo)
    value *= Format::Rule::inverse(scale);
  else
    value /= scale.value;
  if constexpr (Format::Rule::kHasOffset) value = add_offset(value, scale.offset);
  return from_bits(to_bits(value) & -uint32_t{scale.is_usable});
}

template <class Format>
QUANTOPS_INLINE void apply_scale(float* values, int64_t count, const Scale scale) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) values[i] = scaled<Format>(values[i], scale);
}

inline void apply_clamp(float* values, int64_t count, const ScaleOptions options) {
  if (!options.clamps) return;
  for (int64_t i = 0; i < count; ++i) values[i] = clamp(values[i], options.qmin, options.qmax);
}

template <class Format>
QUANTOPS_INLINE void store_scale(const Quantization& job, int64_t band, int64_t group, const Scale& scale) {
  job.scales.store(band, group, scale.stored);
  if constexpr (Format::Rule::kHasOffset) job.offsets.store(band, group, static_cast<int32_t>(scale.offset));
}

}  // namespace quantops::cpu::QUANTOPS_ISA
