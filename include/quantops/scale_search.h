// The FP4 rules that try several scales for a group, and keep the one with the least squared error.
//
// Every device has to choose alike, so each step here is fixed to the bit. A group's magnitudes are first
// multiplied by a `unit`, after which a candidate is a scale of four significant bits. Their squared errors
// are added in runs of kSearchRun, and the runs in a balanced tree.
#pragma once

#include "quantops/importance.h"
#include "quantops/scale_rules.h"

namespace quantops {

inline constexpr int kSearchRun = 8;
// A factor of every unit, which leaves room for the scaling in Candidate.
inline constexpr float kSearchHeadroom = 0x1p-9f;

// A quotient goes to its nearest code by rounding its float32 bits to one bit of mantissa, with ties away
// from zero, which leaves the error as it is.
struct Candidate {
  float scale, inverse;

#if defined(__CUDA_ARCH__)
  // Quotients are times 2^-126, so that E2M1's subnormal code is a subnormal float, and needs no branch.
  static constexpr float kScaling = 0x1p126f;
#else
  // Subnormals are slow on many processors. Adding 1 to a smaller quotient rounds it alike.
  static constexpr float kScaling = 1.0f;
#endif

  template <class Division>
  static QUANTOPS_INLINE Candidate of(float scale) {
    const float scaled = scale * (kSearchHeadroom * kScaling);
    return {scaled, Division::inverse(scaled)};
  }

  QUANTOPS_INLINE float add_error(float sum, float magnitude, float weight) const {
    const float quotient = magnitude * inverse;
#if defined(__CUDA_ARCH__)
    const float code = rounded(quotient);
#else
    const float code =
        quotient < 1 ? rounded(__builtin_fmaf(magnitude, inverse, 1.0f)) - 1 : rounded(quotient);
#endif
    const float error = __builtin_fmaf(-code, scale, magnitude);
    return __builtin_fmaf(error * weight, error, sum);
  }

 private:
  // The NaN of a zero scale becomes the largest code, which that scale takes to zero.
  static QUANTOPS_INLINE float rounded(float quotient) {
    constexpr uint32_t kStep = 1 << 22;
    return from_bits(at_most(to_bits(quotient) + kStep / 2, to_bits(E2M1::kLargest / kScaling)) & -kStep);
  }
};

// Candidates are stored bytes. Number 0 is `first`, the default rule's, and wins a tie.
template <class Rule>
struct Candidates;

template <>
struct Candidates<Mxfp4Rule> {
  static QUANTOPS_INLINE int count(Search) { return 2; }
  static QUANTOPS_INLINE bool applies(uint32_t first, float) { return first != E8M0::kNan; }
  static QUANTOPS_INLINE float unit(uint32_t first, float) {
    return MxRule::inverse({0, first, true}) * kSearchHeadroom;
  }

  static QUANTOPS_INLINE uint32_t other(int, uint32_t first, Range, float, Search) {
    return at_least(first, 1u) - 1;
  }

  static QUANTOPS_INLINE float in_units(uint32_t stored, uint32_t first) {
    return stored == first ? 1.0f : 0.5f;
  }

  static QUANTOPS_INLINE Scale scale(uint32_t stored, float) {
    return {E8M0::decode(stored), stored, stored != E8M0::kNan};
  }
};

template <>
struct Candidates<Nvfp4Rule> {
  static QUANTOPS_INLINE int count(Search search) { return search == Search::kFourOverSix ? 2 : 9; }

  // Under a subnormal global scale, the unit would have too few bits and a candidate could overflow.
  static QUANTOPS_INLINE bool applies(uint32_t first, float global) {
    return (first != E4M3::kNan) & (global >= kSmallestNormal);
  }

  static QUANTOPS_INLINE float unit(uint32_t, float global) { return global * kSearchHeadroom; }

  static QUANTOPS_INLINE uint32_t other(int number, uint32_t first, Range range, float global,
                                        Search search) {
    if (search == Search::kFourOverSix) return encode_one<E4M3>(global * (from_bits(range.above) * 0.25f));
    return clamp(static_cast<int>(first) + number - (number < 3 ? 3 : 2), 0, 126);
  }

  static QUANTOPS_INLINE float in_units(uint32_t stored, uint32_t) { return decode_one<E4M3>(stored); }

  template <class Division = TrueDivision>
  static QUANTOPS_INLINE Scale scale(uint32_t stored, float global) {
    const float value = Division::divide(decode_one<E4M3>(stored), global);
    return {value, stored, stored != E4M3::kNan && value != 0};
  }
};

template <class Rule>
concept HasCandidates = requires { sizeof(Candidates<Rule>); };

}  // namespace quantops
