// Integer elements. Casts round to nearest even and saturate; callers never pass NaN.
#pragma once

#include "quantops/number_type.h"

namespace quantops {

QUANTOPS_INLINE float round_to_integer(float value) { return __builtin_rintf(value); }

QUANTOPS_INLINE float add_zero_point(float quotient, float zero_point) {
  return round_to_integer(quotient) + zero_point;
}

QUANTOPS_INLINE float zero_if_nan(float value) { return value != value ? 0.0f : value; }

template <bool Signed>
struct Byte {
  static constexpr DType kId = Signed ? DType::kInt8 : DType::kUInt8;
  static constexpr int kBits = 8;
  static constexpr float kLargest = Signed ? 127.0f : 255.0f;
  static constexpr float kLowest = Signed ? -128.0f : 0.0f;

  // The last place of 1.5 * 2^23 is 1, so the sum's low bits are the rounded value.
  static QUANTOPS_INLINE uint32_t encode(float value) {
    return to_bits(clamp(value, float{kLowest}, float{kLargest}) + 0x1.8p23f) & 0xFF;
  }

  static QUANTOPS_INLINE float decode(uint32_t code) {
    constexpr int kSignBit = Signed ? 0x80 : 0;
    return static_cast<float>((static_cast<int>(code) ^ kSignBit) - kSignBit);
  }

  static QUANTOPS_INLINE uint32_t pack(const float* values) {
#if defined(__CUDA_ARCH__)
    uint32_t word = 0;
    for (int i = 2; i >= 0; i -= 2) {
      const int high = __float2int_rn(values[i + 1]), low = __float2int_rn(values[i]);
      if constexpr (Signed)
        asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(high), "r"(low));
      else
        asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(high), "r"(low));
    }
    return word;
#else
    return pack_portably<Byte>(values);
#endif
  }

  static QUANTOPS_INLINE void unpack(uint32_t word, float* values) {
#if defined(__CUDA_ARCH__)
    // As the low byte of 2^23, which takes no turn at the slow conversion unit.
    const uint32_t biased = Signed ? word ^ 0x80808080 : word;
    for (int i = 0; i < 4; ++i)
      values[i] = from_bits(__byte_perm(biased, to_bits(0x1p23f), 0x7650 + i)) - (0x1p23f - kLowest);
#else
    unpack_portably<Byte>(word, values);
#endif
  }
};

using Int8 = Byte<true>;
using UInt8 = Byte<false>;

// A nibble `u` that stands for `u - 8`. Decoders correct for any other zero point.
struct UInt4 {
  static constexpr DType kId = DType::kUInt4;
  static constexpr int kBits = 4;
  static constexpr int kZeroPoint = 8;
  static constexpr float kLargest = 7.0f;
  static constexpr float kLowest = -8.0f;
  // The largest magnitude under any zero point.
  static constexpr float kWidestDifference = 15.0f;

  static QUANTOPS_INLINE uint32_t encode(float value) { return to_bits(in_low_bits(value)) & 15; }
  static QUANTOPS_INLINE float decode(uint32_t code) {
    return static_cast<float>(static_cast<int>(code) - kZeroPoint);
  }
  // The value of the nearest code.
  static QUANTOPS_INLINE float nearest(float value) { return in_low_bits(value) - kAdder; }

  static QUANTOPS_INLINE uint32_t pack(const float* values) {
    uint32_t word = 0;
    for (int i = 7; i >= 0; --i) word = word * 16 + to_bits(in_low_bits(values[i]));
    return word - 0x11111111 * to_bits(kAdder - kZeroPoint);
  }

#if defined(__CUDACC__)
  // Each nibble, less the low four bits of `zero_point`. Both are taken as the low bits of 2^23.
  static __device__ __forceinline__ void unpack_less(uint32_t word, uint32_t zero_point, float* values) {
    const uint32_t nibbles[] = {word & 0x0F0F0F0F, word >> 4 & 0x0F0F0F0F};
    const float zero = from_bits(to_bits(0x1p23f) | (zero_point & 15));
    for (int i = 0; i < 8; ++i)
      values[i] = from_bits(__byte_perm(nibbles[i % 2], to_bits(0x1p23f), 0x7650 + i / 2)) - zero;
  }
#endif

  static QUANTOPS_INLINE void unpack(uint32_t word, float* values) {
#if defined(__CUDA_ARCH__)
    unpack_less(word, kZeroPoint, values);
#else
    unpack_portably<UInt4>(word, values);
#endif
  }

 private:
  // Its last place is 1, and it is even.
  static constexpr float kAdder = 0x1.8p23f + kZeroPoint;

  static QUANTOPS_INLINE float in_low_bits(float value) {
#if defined(__CUDA_ARCH__)
    return fminf(fmaxf(value, kLowest), kLargest) + kAdder;
#else
    return clamp(value, float{kLowest}, float{kLargest}) + kAdder;
#endif
  }
};

// Only ever read, as a zero point.
struct Int32 {
  static constexpr DType kId = DType::kInt32;
  static constexpr int kBits = 32;

  static QUANTOPS_INLINE float decode(uint32_t code) {
    return static_cast<float>(static_cast<int32_t>(code));
  }
  static QUANTOPS_INLINE void unpack(uint32_t word, float* values) { values[0] = decode(word); }
};

template <class Element>
inline constexpr bool kIsInteger =
    Element::kId == DType::kInt8 || Element::kId == DType::kUInt8 || Element::kId == DType::kUInt4;

}  // namespace quantops
