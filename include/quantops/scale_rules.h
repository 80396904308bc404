// Scale rules: from the range of a group's values to its scale.
#pragma once

#include "quantops/elements.h"

namespace quantops {

// Magnitudes as float bits, which order like the floats and put Inf and NaN last.
// Rules without a zero point keep the largest magnitude of either sign in `above`.
struct Range {
  uint32_t above = 0;
  uint32_t below = 0;

  QUANTOPS_INLINE uint32_t amax() const { return at_least(above, below); }
  QUANTOPS_INLINE bool is_finite() const { return amax() < kInfinityBits; }

  QUANTOPS_INLINE void merge(Range other) {
    above = at_least(above, other.above);
    below = at_least(below, other.below);
  }
};

struct Scale {
  float value;      // what the values are divided by
  uint32_t stored;  // what the scale tensor holds
  bool is_usable;   // if not, the codes are zero bytes
  float zero_point = 0;
};

struct E8M0 {
  static constexpr DType kId = DType::kE8M0;
  static constexpr int kBits = 8;
  static constexpr uint32_t kNan = 0xFF;

  static QUANTOPS_INLINE float decode(uint32_t code) {
    return from_bits(code == kNan ? kNanBits : at_least(code << 23, to_bits(0x1p-127f)));
  }
};

enum class Rounding : uint8_t { kExact, kCeil, kFloor, kEven };

// The scales that are tried beside the one that the rounding gives. See scale_search.h and int4_search.h.
enum class Search : uint8_t { kNone, kFourOverSix, kNeighbours };

// A value of the `scale_rule` argument.
struct NamedRule {
  const char* name;
  Rounding rounding;
  Search search = Search::kNone;
};

// The run-time half of a rule. It costs once a group, and keeps the number of kernels down.
struct ScaleOptions {
  float qmax = 0;
  float eps = 0;
  // A power-of-two scale's exponent is that of (bits of the magnitude - anchor).
  int32_t anchor = 0;
  bool is_power_of_two = false;
  DType dtype = DType::kF32;
  // Quotients are clamped to [qmin, qmax]. False when that could not change a code.
  bool clamps = false;
  Search search = Search::kNone;
  float qmin = 0;
};

template <class Element>
ScaleOptions scale_options(Rounding rounding, DType dtype, float eps, float qmax = Element::kLargest,
                           float qmin = Element::kLowest) {
  const uint32_t bits = to_bits(qmax);
  uint32_t anchor = rounding == Rounding::kCeil ? bits - 0x7FFFFF : bits & kInfinityBits;
  if constexpr (!kIsInteger<Element>) {
    if (rounding == Rounding::kEven) anchor -= 1u << (22 - Element::kMantissaBits);
  }
  // A quotient passes qmax by a rounding error at most, and then casts back to it if it is a code.
  const bool saturates = qmax >= Element::kLargest && qmin <= Element::kLowest;
  const bool casts_back = qmax >= 2 && qmin <= -qmax && Element::decode(Element::encode(qmax)) == qmax;
  return {.qmax = qmax,
          .eps = eps,
          .anchor = static_cast<int32_t>(anchor),
          .is_power_of_two = rounding != Rounding::kExact,
          .dtype = dtype,
          .clamps = !saturates && !casts_back,
          .qmin = qmin};
}

QUANTOPS_INLINE uint32_t exponent_byte(uint32_t magnitude, int32_t anchor, int bias = 127) {
  return clamp(((static_cast<int32_t>(magnitude) - anchor) >> 23) + bias, 0, 254);
}

template <class Type>
QUANTOPS_INLINE Scale scale_in_16_bits(float value, bool is_finite) {
  const uint32_t code =
      clamp(encode_one<Type>(value), uint32_t{Type::kSmallestScale}, uint32_t{Type::kLargestFinite});
  return {decode_one<Type>(code), is_finite ? code : 0x7FFF, is_finite};
}

// The scale that is applied is the one that is stored, so it is rounded first.
QUANTOPS_INLINE Scale scale_in(DType dtype, float value, bool is_finite) {
  if (dtype == DType::kF32) {
    value = at_least(value, float{kSmallestNormal});
    return {value, is_finite ? to_bits(value) : kNanBits, is_finite};
  }
  if (dtype == DType::kBF16) return scale_in_16_bits<BF16>(value, is_finite);
  return scale_in_16_bits<F16>(value, is_finite);
}

// With such an `eps` or global scale, a group's scale is far from overflow and underflow, or zero.
QUANTOPS_INLINE bool is_moderate(float value) { return is_between(value, 0x1p-48f, 0x1p48f); }

// A back end that has checked the operands' range can pass a rule a faster way to the same quotient.
struct TrueDivision {
  static QUANTOPS_INLINE float divide(float dividend, float divisor) { return dividend / divisor; }
  static QUANTOPS_INLINE float inverse(float value) { return 1 / value; }
};

struct RuleDefaults {
  static constexpr DType kScaleType = DType::kF32;
  static constexpr NamedRule kNames[] = {{"exact", Rounding::kExact}};
  static constexpr bool kHasZeroPoint = false;
  static constexpr bool kHasGlobalScale = false;
  static constexpr bool kIsAlwaysPowerOfTwo = false;
  // Whether a scale has the dtype of the values. `kScaleType` is then the widest that it can be.
  static constexpr bool kHasValueTypedScale = false;
};

// `exact` and `ceil` for FP8 and INT8, and the symmetric dynamic scale.
struct SymmetricRule : RuleDefaults {
  static constexpr NamedRule kNames[] = {{"exact", Rounding::kExact}, {"ceil", Rounding::kCeil}};

  template <class Element, class Division = TrueDivision>
  static QUANTOPS_INLINE Scale scale(Range range, const ScaleOptions& options, float) {
    const bool is_finite = range.is_finite();
    const float largest = at_least(from_bits(range.above), options.eps);
    if (!options.is_power_of_two)
      return scale_in(options.dtype, Division::divide(largest, options.qmax), is_finite);
    // With a qmax under 2, a subnormal magnitude has a scale above the least one.
    const bool is_subnormal = largest < kSmallestNormal;
    const uint32_t normalized = to_bits(is_subnormal ? largest * 0x1p24f : largest);
    const uint32_t byte =
        largest > 0 ? exponent_byte(normalized, options.anchor, is_subnormal ? 103 : 127) : 0;
    const uint32_t stored = is_finite ? byte : E8M0::kNan;
    const float value = E8M0::decode(stored);
    return {value, options.dtype == DType::kF32 ? to_bits(value) : stored, is_finite};
  }
};

struct AsymmetricRule : RuleDefaults {
  static constexpr bool kHasZeroPoint = true;

  template <class Element>
  static QUANTOPS_INLINE Scale scale(Range range, const ScaleOptions& options, float) {
    const float below = from_bits(range.below);
    const float step = at_most((from_bits(range.above) + below) / 255.0f, float{kLargestFloat});
    Scale scale = scale_in(options.dtype, step, range.is_finite());
    const float zero_point = round_to_integer(Element::kLowest + below / scale.value);
    scale.zero_point = scale.is_usable ? at_most(zero_point, float{Element::kLargest}) : 0.0f;
    return scale;
  }
};

// `ceil`, `floor` and `even` for the MX formats.
struct MxRule : RuleDefaults {
  static constexpr DType kScaleType = DType::kE8M0;
  static constexpr NamedRule kNames[] = {
      {"ceil", Rounding::kCeil}, {"floor", Rounding::kFloor}, {"even", Rounding::kEven}};
  static constexpr bool kIsAlwaysPowerOfTwo = true;

  template <class Element>
  static QUANTOPS_INLINE Scale scale(Range range, const ScaleOptions& options, float) {
    const uint32_t byte = exponent_byte(range.above, options.anchor);
    return {E8M0::decode(byte), range.is_finite() ? byte : E8M0::kNan, range.is_finite()};
  }

  // Exact, so multiplying by it is dividing by the scale.
  static QUANTOPS_INLINE float inverse(Scale scale) {
    return from_bits(at_least(to_bits(0x1p127f) - (scale.stored << 23), to_bits(0x1p-127f)));
  }
};

struct Mxfp4Rule : MxRule {
  static constexpr NamedRule kNames[] = {MxRule::kNames[0],
                                         MxRule::kNames[1],
                                         MxRule::kNames[2],
                                         {"search", Rounding::kCeil, Search::kNeighbours}};
};

struct Nvfp4Rule : RuleDefaults {
  static constexpr DType kScaleType = DType::kE4M3;
  static constexpr NamedRule kNames[] = {{"nvfp4", Rounding::kExact},
                                         {"four_over_six", Rounding::kExact, Search::kFourOverSix},
                                         {"search", Rounding::kExact, Search::kNeighbours}};
  static constexpr bool kHasGlobalScale = true;

  static QUANTOPS_INLINE bool is_valid(float global) { return to_bits(global) - 1 < kInfinityBits - 1; }

  static QUANTOPS_INLINE float decode(uint32_t stored, float global) {
    return is_valid(global) ? decode_one<E4M3>(stored) / global : from_bits(kNanBits);
  }

  template <class Element, class Division = TrueDivision>
  static QUANTOPS_INLINE Scale scale(Range range, const ScaleOptions&, float global) {
    const bool is_finite = range.is_finite() && is_valid(global);
    const uint32_t stored =
        encode_one<E4M3>(global * Division::divide(from_bits(range.above), Element::kLargest));
    const float value = Division::divide(decode_one<E4M3>(stored), global);
    return {value, is_finite ? stored : E4M3::kNan, is_finite && value != 0};
  }
};

// Spreads a group's range over the 15 steps between the lowest code and the largest.
struct Int4Rule : RuleDefaults {
  static constexpr NamedRule kNames[] = {{"exact", Rounding::kExact},
                                         {"search", Rounding::kExact, Search::kNeighbours}};
  static constexpr bool kHasValueTypedScale = true;

  template <class Element>
  static QUANTOPS_INLINE Scale scale(Range range, const ScaleOptions& options, float) {
    return shrunk(range, 1.0f, options.dtype);
  }

  static QUANTOPS_INLINE Scale shrunk(Range range, float factor, DType dtype) {
    const float smallest_normal = dtype == DType::kF16 ? 0x1p-14f : kSmallestNormal;
    const float value = from_bits(range.above) / 7.5f * factor;
    return scale_in(dtype, at_least(value, smallest_normal), range.is_finite());
  }
};

// The global scale that takes a row's largest value to the largest code under the largest group scale.
struct Nvfp4GlobalRule : RuleDefaults {
  template <class Element>
  static QUANTOPS_INLINE Scale scale(Range range, const ScaleOptions&, float) {
    const float value =
        at_most(E4M3::kLargest * E2M1::kLargest / from_bits(range.above), float{kLargestFloat});
    return {value, range.is_finite() ? to_bits(value) : kNanBits, range.is_finite()};
  }
};

}  // namespace quantops
