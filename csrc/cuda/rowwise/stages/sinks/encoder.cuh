// The middle part of a quantizing sink: from values and their scale to codes.
#pragma once

#include "cuda/primitives/division.cuh"

namespace quantops::cuda {

#if defined(__CUDA_ARCH__) && !(__CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000)
template <class Element>
inline constexpr float kEncoderDivisor = Element::kId == DType::kE2M1 ? 8 : 1;
#else
template <class Element>
inline constexpr float kEncoderDivisor = 1;
#endif

// `divide(value, index)` divides by the scale times `kEncoderDivisor`, since the software FP4 encoder takes
// eighths.
template <class Element, class T, int N, class Divide>
__device__ __forceinline__ Chunk<Element, N> encode_quotients(const Chunk<T, N>& chunk, Divide divide) {
  const Floats<N> values = chunk.widen();
  Floats<N> quotients;
  if constexpr (kEncoderDivisor<Element> == 1) {
    for (int i = 0; i < N; ++i) quotients.at[i] = divide(values.at[i], i);
    return Chunk<Element, N>::narrow(quotients);
  } else {
    Chunk<Element, N> codes;
    for (int i = 0; i < N; ++i) quotients.at[i] = divide(fabsf(values.at[i]), i);
    for (int i = 0; i < N / 8; ++i)
      codes.words.at[i] = Element::pack_eighths(quotients.at + 8 * i, values.at + 8 * i);
    return codes;
  }
}

// Drops the lowest `Bits` bits, and brings in as many of `top` at the other end.
template <int Bits, int Count>
__device__ __forceinline__ void shift_in(Words<Count>& words, uint32_t top) {
  for (int i = 0; i < Count; ++i)
    words.at[i] = __funnelshift_rc(words.at[i], i + 1 < Count ? words.at[(i + 1) % Count] : top, Bits);
}

// With true division, for extreme scales and for the clamp that few callers need. The loop passes the
// chunk through its first word, which keeps the code short and the values in registers.
template <class Element, class T, int N>
__device__ __noinline__ Chunk<Element, N> encode_slowly(Chunk<T, N> chunk, float divisor, float zero_point,
                                                        float low, float high) {
  Chunk<Element, N> codes = {};
#pragma unroll 1
  for (int i = 0; i < N; ++i) {
    float value = clamp(decode_one<T>(chunk.words.at[0]) / divisor, low, high);
    if constexpr (kIsInteger<Element>) value = add_zero_point(zero_if_nan(value), zero_point);
    shift_in<T::kBits>(chunk.words, 0);
    shift_in<Element::kBits>(codes.words, encode_one<Element>(value));
  }
  return codes;
}

template <class Format>
struct Encoder {
  using Element = typename Format::Element;
  using Rule = typename Format::Rule;

  // By the fastest way that is exact for this scale.
  template <class T, int N>
  static __device__ __forceinline__ Chunk<Element, N> encode(const Chunk<T, N>& chunk, const Scale& scale,
                                                             Range range, const ScaleOptions& options) {
    if constexpr (Rule::kIsAlwaysPowerOfTwo) {
      const float inverse = exact_inverse(scale);
      return encode_quotients<Element>(chunk, [&](float value, int) { return value * inverse; })
          .zero_unless(scale.is_usable);
    } else {
      if (__builtin_expect(takes_fast_path(scale, range, options), 1))
        return by_reciprocal(chunk, nonzero_divisor(scale, range), scale.zero_point);
      return by_true_division(chunk, scale, options);
    }
  }

  // Zeros take it under any scale, by dividing by 1.
  static __device__ __forceinline__ bool takes_fast_path(const Scale& scale, Range range,
                                                         const ScaleOptions& options) {
    const bool is_exact = Divisor::is_exact(scale.value, range.amax()) | (range.amax() == 0);
    return is_exact & scale.is_usable & !(std::is_same_v<Rule, SymmetricRule> && options.clamps);
  }

  static __device__ __forceinline__ float nonzero_divisor(const Scale& scale, Range range) {
    return range.amax() == 0 ? 1.0f : scale.value;
  }

  static __device__ __forceinline__ float exact_inverse(const Scale& power_of_two) {
    return Rule::inverse(power_of_two) * (1 / kEncoderDivisor<Element>);
  }

  template <class T, int N>
  static __device__ __forceinline__ Chunk<Element, N> by_reciprocal(const Chunk<T, N>& chunk, float scale,
                                                                    float zero_point) {
    const auto divisor = CodeDivisor<T>::of(scale * kEncoderDivisor<Element>);
    return encode_quotients<Element>(chunk, [&](float value, int) {
      return Rule::kHasZeroPoint ? add_zero_point(divisor.quotient(value), zero_point)
                                 : divisor.quotient(value);
    });
  }

  template <class T, int N>
  static __device__ __forceinline__ Chunk<Element, N> by_true_division(const Chunk<T, N>& chunk,
                                                                       const Scale& scale,
                                                                       const ScaleOptions& options) {
    if (!scale.is_usable) return {};
    return encode_slowly<Element>(chunk, scale.value, scale.zero_point,
                                  options.clamps ? options.qmin : -kInfinity,
                                  options.clamps ? options.qmax : kInfinity);
  }
};

}  // namespace quantops::cuda
