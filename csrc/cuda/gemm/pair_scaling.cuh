// How each four-bit format's codes become weights, two at a time in a 16-bit type. Both mainloops use it.
#pragma once

#include "cuda/ptx/half2.cuh"
#include "quantops/formats.h"

namespace quantops::cuda::gemm {

// `kWeightFactor` is what the results are larger than the weights by. Eight-bit formats scale in float32.
template <class T, class Format>
struct PairScaling {
  static constexpr float kWeightFactor = 1;
};

// FP4 codes arrive with their bits only moved, so as their values times E2M1::kPairScaling.
template <class T>
struct PairScaling<T, Nvfp4Format> {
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
  static constexpr bool kIsBF16 = T::kId == DType::kBF16;
  static constexpr float kWeightFactor = 1;

  static __device__ __forceinline__ float factor(uint32_t scale, int) {
    return kIsBF16 ? E8M0::decode(scale) : E8M0::decode(scale) * 0.5f;
  }

  static __device__ __forceinline__ uint32_t apply(uint32_t codes, uint32_t factors) {
    constexpr uint32_t kLargestPowers = kIsBF16 ? 0x7E807E80 : 0x78007800;
    return ptx::mul_x2<T>(ptx::mul_x2<T>(codes, kLargestPowers), factors);
  }
};

}  // namespace quantops::cuda::gemm
