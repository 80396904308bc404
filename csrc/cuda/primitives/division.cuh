// Correctly rounded division of many values by one scale.
#pragma once

#include "cuda/primitives/chunk.cuh"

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
  static __device__ __forceinline__ bool is_exact(float value, uint32_t amax) {
    return is_between(value, 0x1p-60f, 0x1p60f) && amax <= to_bits(0x1p60f);
  }

  static __device__ __forceinline__ float divide(float dividend, float divisor) {
    return of(divisor).quotient(dividend);
  }

  static __device__ __forceinline__ float inverse(float value) { return of(value).inverse_; }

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
  // The leading term is set below the reciprocal, so that the trailing one is positive and -0 stays -0. The
  // trailing term is rounded up a little, for the one quotient that comes close to going wrong: 2 over the
  // float before it.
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

}  // namespace quantops::cuda
