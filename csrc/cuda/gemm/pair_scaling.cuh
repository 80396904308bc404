// How each four-bit format's codes become weights, two at a time in a 16-bit type. Both mainloops use it.
#pragma once

#include "cuda/ptx/half2.cuh"
#include "quantops/formats.h"

namespace quantops::cuda::gemm {

// Rounding to a code can take a float16 weight past 65504, but not past twice that. So float16 weights are
// halved.
template <class T>
inline constexpr float kHeadroom = T::kId == DType::kF16 ? 0.5f : 1;

// `kWeightFactor` is what the results are larger than the weights by. Eight-bit formats scale in float32.
template <class T, class Format>
struct PairScaling {
  using ScaleTypes = List<F32, E8M0>;
  static constexpr float kWeightFactor = kHeadroom<T>;
};

// FP4 codes arrive with their bits only moved, so as their values times E2M1::kPairScaling.
template <class T>
struct PairScaling<T, Nvfp4Format> {
  using ScaleTypes = List<E4M3>;
  // The most that an E4M3 scale can be raised by within T. Its product with a code is then exact.
  static constexpr float kRaise = T::kId == DType::kBF16 ? 0x1p118f : 0x1p7f;
  static constexpr float kWeightFactor = kRaise * E2M1::kPairScaling<T>;

  // For scale `i` of a word of them.
  static __device__ __forceinline__ float factor(uint32_t scales, int i) {
    float values[4];
    E4M3::unpack(scales, values);
    return values[i] * kRaise;
  }

  static __device__ __forceinline__ uint32_t apply(uint32_t codes, uint32_t factors) {
    return ptx::mul_x2<T>(codes, factors);
  }
};

// An E8M0 scale has no room to be raised, so codes are raised first: to their values, or in float16 to twice
// those.
template <class T>
struct PairScaling<T, Mxfp4Format> {
  using ScaleTypes = List<E8M0>;
  static constexpr bool kIsBF16 = T::kId == DType::kBF16;
  static constexpr float kWeightFactor = kHeadroom<T>;

  static __device__ __forceinline__ float factor(uint32_t scale, int) {
    return kIsBF16 ? E8M0::decode(scale) : E8M0::decode(scale) * (0.5f * kWeightFactor);
  }

  static __device__ __forceinline__ uint32_t apply(uint32_t codes, uint32_t factors) {
    constexpr uint32_t kLargestPowers = kIsBF16 ? 0x7E807E80 : 0x78007800;
    return ptx::mul_x2<T>(ptx::mul_x2<T>(codes, kLargestPowers), factors);
  }
};

// A nibble becomes the lowest bits of a power of two whose last place is kWeightFactor, and the same with the
// zero point is taken off.
template <class T>
struct PairScaling<T, Int4Format> {
  // A scale is rounded to T first. That is within the bound for bfloat16, but float16 lacks the range.
  using ScaleTypes = std::conditional_t<T::kId == DType::kBF16, List<BF16, F16, F32>, List<F16>>;
  static constexpr float kWeightFactor = kHeadroom<T>;
  static constexpr uint32_t kPower = T::kId == DType::kBF16 ? 0x4300 : 0x6000;

  // The scale in the lower half, and in the upper one what to add to a code.
  template <class Scale>
  static __device__ __forceinline__ uint32_t word(uint32_t scale, uint32_t zero_point) {
    const uint32_t factor = std::is_same_v<Scale, T> ? scale : encode_one<T>(decode_one<Scale>(scale));
    return __byte_perm(factor, (zero_point & 15) | kPower | 0x8000, 0x5410);
  }

  // Only the lowest four bits of each half of `codes` count.
  static __device__ __forceinline__ uint32_t apply(uint32_t codes, uint32_t word) {
    uint32_t raised;
    asm("lop3.b32 %0, %1, 0x000F000F, %2, 0xEA;" : "=r"(raised) : "r"(codes), "r"(kPower * 0x10001));
    return ptx::mul_x2<T>(ptx::add_x2<T>(raised, ptx::mov_x2<true>(word)), ptx::mov_x2<false>(word));
  }
};

}  // namespace quantops::cuda::gemm
