// The three types that activations come in.
#pragma once

#include "quantops/number_type.h"
#include "quantops/type_list.h"

namespace quantops {

struct F32 {
  static constexpr DType kId = DType::kF32;
  static constexpr int kBits = 32;
  static constexpr float kLargest = kLargestFloat;

  static QUANTOPS_INLINE uint32_t encode(float value) { return to_bits(value); }
  static QUANTOPS_INLINE float decode(uint32_t code) { return from_bits(code); }
  static QUANTOPS_INLINE uint32_t pack(const float* values) { return encode(values[0]); }
  static QUANTOPS_INLINE void unpack(uint32_t word, float* values) { values[0] = decode(word); }
};

struct BF16 {
  static constexpr DType kId = DType::kBF16;
  static constexpr int kBits = 16;
  static constexpr float kLargest = 0x1.FEp127f;
  static constexpr uint32_t kSmallestScale = 0x0080;  // 2^-126
  static constexpr uint32_t kLargestFinite = 0x7F7F;

  static QUANTOPS_INLINE uint32_t encode(float value) {
    const uint32_t bits = to_bits(value);
    return (value != value ? kNanBits : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }

  static QUANTOPS_INLINE float decode(uint32_t code) { return from_bits(code << 16); }

  static QUANTOPS_INLINE uint32_t pack(const float* values) {
#if __CUDA_ARCH__ >= 800
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(values[1]), "f"(values[0]));
    return word;
#else
    return pack_portably<BF16>(values);
#endif
  }

  static QUANTOPS_INLINE void unpack(uint32_t word, float* values) {
    values[0] = from_bits(word << 16);
    values[1] = from_bits(word & 0xFFFF0000);
  }
};

struct F16 {
  static constexpr DType kId = DType::kF16;
  static constexpr int kBits = 16;
  static constexpr float kLargest = 65504;
  static constexpr uint32_t kSmallestScale = 0x0001;  // 2^-24
  static constexpr uint32_t kLargestFinite = 0x7BFF;

  static QUANTOPS_INLINE uint32_t encode(float value) {
    const uint32_t magnitude = to_bits(value) & kMagnitudeMask;
    // 65536 encodes as the code after the largest finite one, which is Inf.
    const uint32_t code = Minifloat<5, 10>::encode(at_most(magnitude, to_bits(65536.0f)));
    return (value != value ? 0x7E00 : code) | (to_bits(value) >> 31 << 15);
  }

  static QUANTOPS_INLINE float decode(uint32_t code) {
    const uint32_t magnitude = code & 0x7FFF;
    const uint32_t special = magnitude > kLargestFinite ? kInfinityBits : 0;
    return from_bits(Minifloat<5, 10>::decode(magnitude) | special | (code >> 15 << 31));
  }

  static QUANTOPS_INLINE uint32_t pack(const float* values) {
#if defined(__CUDA_ARCH__)
    uint32_t word;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(values[1]), "f"(values[0]));
#else
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %2; cvt.rn.f16.f32 b, %1; mov.b32 %0, {a, b};}"
        : "=r"(word)
        : "f"(values[1]), "f"(values[0]));
#endif
    return word;
#else
    return pack_portably<F16>(values);
#endif
  }

  static QUANTOPS_INLINE void unpack(uint32_t word, float* values) {
#if defined(__CUDA_ARCH__)
    asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(values[0]), "=f"(values[1])
        : "r"(word));
#else
    unpack_portably<F16>(word, values);
#endif
  }
};

using FloatTypes = List<BF16, F16, F32>;

// A code's value, for a result of type T. Rounding to the nearest code can double a value at most, so a
// product up to twice T's largest number may have come from a finite T, and stops there. A larger one
// overflows.
template <class T>
QUANTOPS_INLINE float scale_code(float code, float scale) {
  const float value = code * scale;
  return __builtin_fabsf(code * 0.5f * scale) <= T::kLargest ? clamp(value, -T::kLargest, +T::kLargest)
                                                             : value;
}

// One value through `pack` and `unpack`, so that a GPU uses its conversion instructions.
template <class Type>
QUANTOPS_INLINE uint32_t encode_one(float value) {
#if defined(__CUDA_ARCH__)
  const float values[kPerWord<Type>] = {value};
  return Type::pack(values);
#else
  return Type::encode(value);
#endif
}

template <class Type>
QUANTOPS_INLINE float decode_one(uint32_t code) {
#if defined(__CUDA_ARCH__)
  float values[kPerWord<Type>];
  Type::unpack(code, values);
  return values[0];
#else
  return Type::decode(code);
#endif
}

}  // namespace quantops
