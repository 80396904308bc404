// The two 8-bit float elements. Casts saturate.
#pragma once

#include "quantops/floats.h"

namespace quantops {

template <int MantissaBits>
QUANTOPS_INLINE uint32_t encode_fp8(float value, float largest) {
  const uint32_t magnitude = at_most(to_bits(value) & kMagnitudeMask, to_bits(largest));
  const uint32_t code = Minifloat<7 - MantissaBits, MantissaBits>::encode(magnitude);
  return (value != value ? 0x7F : code) | (to_bits(value) >> 31 << 7);
}

struct E4M3 {
  static constexpr DType kId = DType::kE4M3;
  static constexpr int kBits = 8;
  static constexpr int kMantissaBits = 3;
  static constexpr float kLargest = 448.0f;
  static constexpr float kLowest = -448.0f;
  static constexpr uint32_t kNan = 0x7F;

  static QUANTOPS_INLINE uint32_t encode(float value) { return encode_fp8<kMantissaBits>(value, kLargest); }

  static QUANTOPS_INLINE float decode(uint32_t code) {
    const uint32_t magnitude = code & 0x7F;
    return from_bits((magnitude == kNan ? kNanBits : Minifloat<4, 3>::decode(magnitude)) | (code >> 7 << 31));
  }

  static QUANTOPS_INLINE uint32_t pack(const float* values) {
#if __CUDA_ARCH__ >= 890
    uint32_t word;
    asm("{.reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1; cvt.rn.satfinite.e4m3x2.f32 b, %4, %3;"
        " mov.b32 %0, {a, b};}"
        : "=r"(word)
        : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
    return word;
#else
    return pack_portably<E4M3>(values);
#endif
  }

  static QUANTOPS_INLINE void unpack(uint32_t word, float* values) {
#if __CUDA_ARCH__ >= 890
    uint32_t low, high;
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;}"
        : "=r"(low), "=r"(high)
        : "r"(word));
    F16::unpack(low, values);
    F16::unpack(high, values + 2);
#else
    unpack_portably<E4M3>(word, values);
#endif
  }
};

// The upper byte of a float16.
struct E5M2 {
  static constexpr DType kId = DType::kE5M2;
  static constexpr int kBits = 8;
  static constexpr int kMantissaBits = 2;
  static constexpr float kLargest = 57344.0f;
  static constexpr float kLowest = -57344.0f;

  static QUANTOPS_INLINE uint32_t encode(float value) { return encode_fp8<kMantissaBits>(value, kLargest); }
  static QUANTOPS_INLINE float decode(uint32_t code) { return F16::decode(code << 8); }

  static QUANTOPS_INLINE uint32_t pack(const float* values) {
#if __CUDA_ARCH__ >= 890
    uint32_t word;
    asm("{.reg .b16 a, b; cvt.rn.satfinite.e5m2x2.f32 a, %2, %1; cvt.rn.satfinite.e5m2x2.f32 b, %4, %3;"
        " mov.b32 %0, {a, b};}"
        : "=r"(word)
        : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
    return word;
#else
    return pack_portably<E5M2>(values);
#endif
  }

  static QUANTOPS_INLINE void unpack(uint32_t word, float* values) {
#if defined(__CUDA_ARCH__)
    F16::unpack(__byte_perm(word, 0, 0x1404), values);
    F16::unpack(__byte_perm(word, 0, 0x3424), values + 2);
#else
    unpack_portably<E5M2>(word, values);
#endif
  }
};

}  // namespace quantops
