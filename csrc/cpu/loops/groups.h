// Measuring a group and dividing it by its scale.
#pragma once

#include "cpu/loops/vectors.h"

namespace quantops::cpu::QUANTOPS_ISA {

template <class Format>
QUANTOPS_INLINE Range range_of(const float* values, int64_t count) {
  if constexpr (Format::Rule::kHasZeroPoint) {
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

QUANTOPS_INLINE Words larger(Words a, Words b) { return a > b ? a : b; }

// Takes a vector of values into a range for each lane.
template <class Format>
QUANTOPS_INLINE void widen_ranges(Words& above, Words& below, Floats values) {
  const Words magnitudes = Words(values) & kMagnitudeMask;
  if constexpr (Format::Rule::kHasZeroPoint) {
    above = larger(above, Words(values) == magnitudes ? magnitudes : 0);
    below = larger(below, Words(values) == magnitudes ? 0 : magnitudes);
  } else {
    above = larger(above, magnitudes);
  }
}

// The ranges of up to `Count` adjacent groups.
template <class Format, int Count>
class Ranges {
 public:
  template <class Size>
  QUANTOPS_INLINE Ranges(const float* values, int64_t groups, Size size) {
    if (size % kLanes != 0 || groups < kLanes / 4) {
      for (int64_t g = 0; g < groups; ++g) set(g, range_of<Format>(values + g * size, size));
      return;
    }
    // A range for each lane of each group. Halving them all together beats reducing each group across lanes.
    for (int64_t g = 0; g < groups; ++g) {
      Words above = {}, below = {};
      for (int64_t i = 0; i < size; i += kLanes)
        widen_ranges<Format>(above, below, load(values + g * size + i, kWhole));
      std::memcpy(above_ + g * kLanes, &above, sizeof above);
      if constexpr (Format::Rule::kHasZeroPoint) std::memcpy(below_ + g * kLanes, &below, sizeof below);
    }
    merge_lanes(above_, groups);
    if constexpr (Format::Rule::kHasZeroPoint) merge_lanes(below_, groups);
  }

  QUANTOPS_INLINE Range operator[](int64_t g) const {
    return {above_[g], Format::Rule::kHasZeroPoint ? below_[g] : 0};
  }

 private:
  QUANTOPS_INLINE void set(int64_t g, Range range) { above_[g] = range.above, below_[g] = range.below; }

  // Leaves the largest lane of vector `g` at index `g`.
  static QUANTOPS_INLINE void merge_lanes(uint32_t* magnitudes, int64_t vectors) {
    const Words even = from_lanes<Words>([](int lane) { return 2 * lane; });
    for (int step = 1; step < kLanes; step *= 2) {
      const int64_t last = vectors - 1;
      vectors = ceil_div(vectors, 2);
      for (int64_t v = 0; v < vectors; ++v) {
        Words first, second;
        std::memcpy(&first, magnitudes + 2 * v * kLanes, sizeof first);
        std::memcpy(&second, magnitudes + at_most(2 * v + 1, last) * kLanes, sizeof second);
        const Words merged =
            larger(__builtin_shuffle(first, second, even), __builtin_shuffle(first, second, even + 1));
        std::memcpy(magnitudes + v * kLanes, &merged, sizeof merged);
      }
    }
  }

  alignas(kCacheLine) uint32_t above_[Count * kLanes], below_[Count * kLanes];
};

// The scales of up to `Count` groups or columns. One array for each field, so that loops vectorise.
template <class Format, int Count>
class Scales {
 public:
  QUANTOPS_INLINE void set(int64_t i, const Scale& scale) {
    if constexpr (Rule::kIsAlwaysPowerOfTwo)
      operands_[i] = Rule::inverse(scale);
    else
      operands_[i] = scale.value;
    if constexpr (Rule::kHasZeroPoint) zero_points_[i] = scale.zero_point;
    masks_[i] = -uint32_t{scale.is_usable};
  }

  // The value to cast.
  QUANTOPS_INLINE float apply(int64_t i, float value) const {
    value = Rule::kIsAlwaysPowerOfTwo ? value * operands_[i] : value / operands_[i];
    if constexpr (Rule::kHasZeroPoint) value = add_zero_point(value, zero_points_[i]);
    return from_bits((to_bits(value) & masks_[i]) | (to_bits(Format::Element::decode(0)) & ~masks_[i]));
  }

  QUANTOPS_INLINE float zero_point(int64_t i) const { return Rule::kHasZeroPoint ? zero_points_[i] : 0; }

 private:
  using Rule = typename Format::Rule;

  alignas(kCacheLine) float operands_[Count], zero_points_[Count];
  alignas(kCacheLine) uint32_t masks_[Count];
};

inline void apply_clamp(float* values, int64_t count, const ScaleOptions options) {
  if (!options.clamps) return;
  for (int64_t i = 0; i < count; ++i) values[i] = clamp(values[i], options.qmin, options.qmax);
}

// It holds copies of the views, which a loop then need not reload after every scale that it stores.
template <class Format>
class ScaleWriter {
 public:
  explicit ScaleWriter(const sinks::Quantize& sink) : scales_(sink.scales), zero_points_(sink.zero_points) {}

  QUANTOPS_INLINE void write(int64_t band, int64_t group, uint32_t stored, float zero_point) const {
    scales_.store(band, group, stored);
    if constexpr (Format::Rule::kHasZeroPoint)
      zero_points_.store(band, group, static_cast<int32_t>(zero_point));
  }

 private:
  ScaleView scales_, zero_points_;
};

}  // namespace quantops::cpu::QUANTOPS_ISA
