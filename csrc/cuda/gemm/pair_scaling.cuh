// How each four-bit format's codes become weights, two at a time in a 16-bit type. Both mainloops use it.
#pragma once

#include "cuda/ptx/half2.cuh"
#include "cuda/ptx/prmt.cuh"
#include "quantops/formats.h"

namespace quantops::cuda::gemm {

// Rounding to a code can take a float16 weight past 65504, but not past twice that. So float16 weights are
// halved.
template <class T>
inline constexpr float kHeadroom = T::kId == DType::kF16 ? 0.5f : 1;

// `word` packs what 32 adjacent weights need of their scales, and `apply` makes a pair of weights with it.
// `kWeightFactor` is what the results are larger than the weights by. Eight-bit formats scale in float32.
template <class T, class Format>
struct PairScaling {
  using ScaleTypes = List<F32, E8M0>;
  static constexpr float kWeightFactor = kHeadroom<T>;
};

// The compiler would set a constant up anew for each use. It cannot know that `threadIdx.z` is zero.
__device__ __forceinline__ uint32_t in_a_register(uint32_t constant) { return constant + threadIdx.z; }

// The four FP4 codes in the lower half of `codes` as four bytes, each 48 + 8 * its value. prmt looks up three
// bits in a table, and gives zero where the fourth is set, so one lookup serves each sign.
__device__ __forceinline__ uint32_t fp4_as_integers(uint32_t codes) {
  return ptx::prmt(in_a_register(0x3C383430), 0x60504840, codes) +
         ptx::prmt(in_a_register(0x24282C30), 0x00101820, codes ^ 0x8888);
}

// Those bytes are subnormal numbers as they stand, so one FMA takes off the 48 and scales them, exactly.
template <class T>
struct PairScaling<T, Nvfp4Format> {
  using ScaleTypes = List<E4M3>;
  static constexpr bool kIsBF16 = T::kId == DType::kBF16;
  // The most that an E4M3 scale can be raised by within T.
  static constexpr float kRaise = kIsBF16 ? 0x1p118f : 0x1p7f;
  static constexpr float kWeightFactor = kIsBF16 ? 0x1p-12f : 0x1p-14f;

  // Two groups' scales.
  template <class Scale>
  static __device__ __forceinline__ uint32_t word(uint32_t scales, uint32_t) {
    float values[4];
    E4M3::unpack(scales, values);
    return ptx::mul_x2<T>(T::pack(values), ptx::cvt_x2<T>(kRaise));
  }

  // Pair `i` of four codes.
  static __device__ __forceinline__ uint32_t apply(uint32_t codes, int i, uint32_t word, int group) {
    constexpr uint32_t kNegatedOffsets = 0x80308030;
    const uint32_t addends = ptx::mul_x2<T>(word, kNegatedOffsets);
    return ptx::fma_x2<T>(__byte_perm(fp4_as_integers(codes), 0, 0x4140 + 0x0202 * i),
                          ptx::mov_x2(word, group), ptx::mov_x2(addends, group));
  }
};

// An E8M0 scale has no room to be raised. So the bytes become the last places of a power of two, which is
// then taken off with the 48. That leaves half of each value.
template <class T>
struct PairScaling<T, Mxfp4Format> {
  using ScaleTypes = List<E8M0>;
  static constexpr bool kIsBF16 = T::kId == DType::kBF16;
  static constexpr float kWeightFactor = 0.5f;

  template <class Scale>
  static __device__ __forceinline__ uint32_t word(uint32_t scale, uint32_t) {
    if constexpr (!kIsBF16) return ptx::cvt_x2<T>(E8M0::decode(scale));
    // The lowest code is subnormal, and the FMA turns the highest from infinity into NaN.
    const uint32_t powers = max(scale * 0x00800080, 0x00400040u);
    return ptx::fma_x2<T>(powers, 0, powers);
  }

  static __device__ __forceinline__ uint32_t apply(uint32_t codes, int i, uint32_t word, int) {
    constexpr uint32_t kPower = kIsBF16 ? 0x41 : 0x54;  // the upper byte of 8 or of 64
    constexpr uint32_t kNegatedOffsets = (0x8030 | kPower << 8) * 0x10001;
    const uint32_t pair = __byte_perm(fp4_as_integers(codes), in_a_register(kPower), 0x4140 + 0x0202 * i);
    return ptx::mul_x2<T>(ptx::add_x2<T>(pair, kNegatedOffsets), word);
  }
};

// A byte's nibbles are masked out where they lie, one in each half. In bfloat16 they are then subnormal
// numbers, and in float16 the last places of two powers of two. One exact operation aligns them and takes the
// zero point off.
template <class T>
struct PairScaling<T, Int4Format> {
  static constexpr bool kIsBF16 = T::kId == DType::kBF16;
  // A scale is rounded to T first. That is within the bound for bfloat16, but float16 lacks the range.
  using ScaleTypes = std::conditional_t<kIsBF16, List<BF16, F16, F32>, List<F16>>;
  static constexpr float kWeightFactor = kIsBF16 ? 0x1p-6f : kHeadroom<T>;

  // The scale in the lower half, and the zero point in the upper one.
  template <class Scale>
  static __device__ __forceinline__ uint32_t word(uint32_t scale, uint32_t zero_point) {
    const uint32_t factor = std::is_same_v<Scale, T> ? scale : encode_one<T>(decode_one<Scale>(scale));
    const uint32_t word = __byte_perm(factor, zero_point & 15, 0x5410);
    constexpr uint32_t kOneAndNegatedRaise = 0xFF003F80;  // 1 and -2^127
    return kIsBF16 ? ptx::mul_x2<T>(word, kOneAndNegatedRaise) : word;
  }

  // The pair in byte `i` of `codes`.
  static __device__ __forceinline__ uint32_t apply(uint32_t codes, uint32_t i, uint32_t word) {
    constexpr uint32_t kNibbles = 0x00F0000F;
    constexpr uint32_t kRaises = 0x7D007F00;  // 2^127 and 2^123
    constexpr uint32_t kPowers = 0x50006000;  // 512 and 32
    uint32_t pair = __byte_perm(codes, 0, 0x1111 * i);
    if constexpr (kIsBF16) {
      pair = ptx::fma_x2<T>(pair & kNibbles, kRaises, ptx::mov_x2(word, 1));
    } else {
      asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(pair) : "n"(kNibbles), "r"(kPowers));
      pair = ptx::add_x2<T>(pair, (word >> 16) * 0x00100001 + (kPowers | 0x80008000));
    }
    return ptx::mul_x2<T>(pair, ptx::mov_x2(word, 0));
  }
};

}  // namespace quantops::cuda::gemm
