// The 4-bit float element: 0, .5, 1, 1.5, 2, 3, 4, 6 and a sign. Casts saturate.
#pragma once

#include "quantops/floats.h"

#if __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000
#include <cuda_fp4.h>
#endif

namespace quantops {

struct E2M1 {
  static constexpr DType kId = DType::kE2M1;
  static constexpr int kBits = 4;
  static constexpr int kMantissaBits = 1;
  static constexpr float kLargest = 6.0f;
  static constexpr float kLowest = -6.0f;

  static QUANTOPS_INLINE uint32_t encode(float value) {
    const uint32_t magnitude = at_most(to_bits(value) & kMagnitudeMask, to_bits(kLargest));
    return Minifloat<2, 1>::encode(magnitude) | (to_bits(value) >> 31 << 3);
  }

  static QUANTOPS_INLINE float decode(uint32_t code) {
    return from_bits(Minifloat<2, 1>::decode(code & 7) | (code >> 3 << 31));
  }

#if defined(__CUDACC__)
  // Packs magnitudes divided by 8, with the signs of `signed_values`. A caller that divides anyway gets
  // the eighth and its clamp for free.
  //
  // For y = min(magnitude, 8) the code is the least of 2y, y + 2 and 0.3y + 5, each rounded to nearest
  // even, which adding 2^23 does. The last slope is the float below 0.3, so that 5 rounds down.
  static __device__ __forceinline__ uint32_t pack_eighths(const float* eighths, const float* signed_values) {
    uint32_t magnitudes = 0, signs = 0;
    for (int i = 7; i >= 0; --i) {
      const float eighth = __saturatef(eighths[i]);
      const uint32_t code =
          __vimin3_u32(to_bits(fmaf(eighth, 16.0f, 0x1p23f)), to_bits(fmaf(eighth, 8.0f, 0x1p23f + 2)),
                       to_bits(fmaf(eighth, 0x1.333332p1f, 0x1p23f + 5)));
      magnitudes = magnitudes * 16 + code;
      signs = __funnelshift_l(to_bits(signed_values[i]), signs, 4);
    }
    // The bits of 2^23 shift out of the word for all but the last two codes added.
    return (magnitudes - 17 * to_bits(0x1p23f)) | (signs & 0x88888888);
  }
#endif

  static QUANTOPS_INLINE uint32_t pack(const float* values) {
#if __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000
    uint32_t word = 0;
    for (int i = 0; i < 8; i += 2) {
      const float2 pair = {values[i], values[i + 1]};
      word |= uint32_t{__nv_cvt_float2_to_fp4x2(pair, __NV_E2M1, cudaRoundNearest)} << (4 * i);
    }
    return word;
#elif defined(__CUDA_ARCH__)
    float eighths[8];
    for (int i = 0; i < 8; ++i) eighths[i] = fabsf(values[i]) * 0.125f;
    return pack_eighths(eighths, values);
#else
    return pack_portably<E2M1>(values);
#endif
  }

  static QUANTOPS_INLINE void unpack(uint32_t word, float* values) {
#if defined(__CUDA_ARCH__)
    // Every magnitude is a float16 with a zero lower byte, so one byte permute looks up four.
    for (int half = 0; half < 2; ++half) {
      const uint32_t codes = word >> (16 * half);
      const uint32_t magnitudes = __byte_perm(0x3E3C3800, 0x46444240, codes & 0x7777);
      const uint32_t signs = __byte_perm(codes << 4, codes, 0x5140) & 0x80808080;
      F16::unpack(__byte_perm(magnitudes | signs, 0, 0x1404), values + 4 * half);
      F16::unpack(__byte_perm(magnitudes | signs, 0, 0x3424), values + 4 * half + 2);
    }
#else
    unpack_portably<E2M1>(word, values);
#endif
  }
};

}  // namespace quantops
