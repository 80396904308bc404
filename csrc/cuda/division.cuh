// Correctly rounded division of many values by one scale.
#pragma once

#include "cuda/chunk.cuh"

namespace quantops::cuda {

// A product with the correctly rounded reciprocal, corrected once by its exact remainder, is the
// correctly rounded quotient as long as nothing on the way overflows or underflows.
class Divisor {
 public:
  // One Newton step rounds the hardware's estimate correctly. This is __frcp_rn without its range check.
  static __device__ __forceinline__ Divisor of(float value) {
    const float estimate = approximate_inverse(value);
    Divisor divisor;
    divisor.value_ = value;
    divisor.inverse_ = fmaf(estimate, -fmaf(estimate, value, -1.0f), estimate);
    return divisor;
  }

  // Whether `quotient` is exact for dividends up to this magnitude, wherever that could change a code.
  static __device__ __forceinline__ bool is_quick(float value, uint32_t magnitude) {
    return is_between(value, 0x1p-60f, 0x1p60f) && magnitude <= to_bits(0x1p60f);
  }

  static __device__ __forceinline__ float divide(float dividend, float divisor) {
    return of(divisor).quotient(dividend);
  }

  __device__ __forceinline__ float value() const { return value_; }

  // The signs are arranged so that -0 stays -0.
  __device__ __forceinline__ float quotient(float dividend) const {
    const float estimate = dividend * inverse_;
    return fmaf(-fmaf(value_, estimate, -dividend), inverse_, estimate);
  }

 private:
  float value_, inverse_;
};

// One instruction fewer for 16-bit dividends, with the reciprocal as a sum of two floats. A quotient can be
// an ulp off, but never passes, reaches or leaves a number of ten significant bits, and every tie between two
// codes is such a number.
class ShortDivisor {
 public:
  // The high part is low, so that the low part is positive and -0 stays -0. The low part is a little high,
  // for the one quotient that comes close to going wrong: 2 over the float before it.
  static __device__ __forceinline__ ShortDivisor of(float value) {
    const uint32_t estimate = to_bits(approximate_inverse(value));
    ShortDivisor divisor;
    divisor.high_ = from_bits(estimate - 2);
    divisor.low_ = fmaf(-value, divisor.high_, 1.0f) * from_bits(estimate + 4);
    return divisor;
  }

  __device__ __forceinline__ float quotient(float dividend) const {
    return fmaf(dividend, high_, dividend * low_);
  }

 private:
  float high_, low_;
};

// For quotients that are only cast to codes.
template <class T>
using CodeDivisor = std::conditional_t<T::kBits == 16, ShortDivisor, Divisor>;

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
__device__ __noinline__ Chunk<Element, N> encode_slowly(Chunk<T, N> chunk, float divisor, float offset,
                                                        float low, float high) {
  Chunk<Element, N> codes = {};
#pragma unroll 1
  for (int i = 0; i < N; ++i) {
    float value = clamp(decode_one<T>(chunk.words.at[0]) / divisor, low, high);
    if constexpr (kIsInteger<Element>) value = add_offset(zero_if_nan(value), offset);
    shift_in<T::kBits>(chunk.words, 0);
    shift_in<Element::kBits>(codes.words, encode_one<Element>(value));
  }
  return codes;
}

}  // namespace quantops::cuda
