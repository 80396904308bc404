// What every number type has in common.
//
// A number type is a struct with `kId`, `kBits`, and
//   encode(float) -> code, decode(code) -> float    portable, branch-free so that loops vectorise
//   pack(floats) -> word, unpack(word, floats)      32 bits at a time, by hardware where there is any
#pragma once

#include "quantops/bits.h"

namespace quantops {

enum class DType : uint8_t {
  kF32,
  kF16,
  kBF16,
  kE4M3,
  kE5M2,
  kE2M1,
  kE8M0,
  kInt8,
  kUInt8,
  kInt32,
  kInt64,
  kUInt4
};

QUANTOPS_INLINE constexpr int bytes_of(DType type) {
  if (type == DType::kInt64) return 8;
  if (type == DType::kF32 || type == DType::kInt32) return 4;
  return type == DType::kF16 || type == DType::kBF16 ? 2 : 1;
}

QUANTOPS_INLINE constexpr int bits_of(DType type) {
  return type == DType::kE2M1 || type == DType::kUInt4 ? 4 : 8 * bytes_of(type);
}

inline const char* name_of(DType type) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "E4M3",  "E5M2",  "E2M1",
                                    "E8M0",    "int8",    "uint8",    "int32", "int64", "uint4"};
  return kNames[static_cast<int>(type)];
}

template <class Type>
inline constexpr int kPerWord = 32 / Type::kBits;

template <class Type>
QUANTOPS_INLINE constexpr int64_t byte_offset(int64_t index) {
  if constexpr (Type::kBits < 8)
    return index >> 1;
  else
    return index * (Type::kBits / 8);
}

template <class Type>
QUANTOPS_INLINE uint32_t pack_portably(const float* values) {
  uint32_t word = 0;
  for (int i = 0; i < kPerWord<Type>; ++i) word |= Type::encode(values[i]) << (i * Type::kBits);
  return word;
}

template <class Type>
QUANTOPS_INLINE void unpack_portably(uint32_t word, float* values) {
  constexpr uint32_t kMask = ~0u >> (32 - Type::kBits);
  for (int i = 0; i < kPerWord<Type>; ++i) values[i] = Type::decode(word >> (i * Type::kBits) & kMask);
}

// Magnitudes of a binary float format that is narrower than float32 in both fields.
template <int ExponentBits, int MantissaBits>
struct Minifloat {
  static constexpr uint32_t kRebias = 128 - (1 << (ExponentBits - 1));
  static constexpr int kDropped = 23 - MantissaBits;
  static constexpr uint32_t kLeastNormal = (kRebias + 1) << 23;

  // Rounds to nearest even by adding a power of two whose last place is the format's step.
  static QUANTOPS_INLINE uint32_t encode(uint32_t magnitude) {
    const uint32_t binade = at_least(magnitude & kInfinityBits, uint32_t{kLeastNormal});
    const uint32_t adder = binade + (kDropped << 23);
    const uint32_t steps = to_bits(from_bits(magnitude) + from_bits(adder)) - adder;
    return steps + ((binade - kLeastNormal) >> kDropped);
  }

  // Subnormal codes go through a subtraction, because subnormal operands are slow on many CPUs.
  static QUANTOPS_INLINE uint32_t decode(uint32_t code) {
    const uint32_t shifted = code << kDropped;
    const float subnormal = from_bits(shifted + kLeastNormal) - from_bits(kLeastNormal);
    return code < (1u << MantissaBits) ? to_bits(subnormal) : shifted + (kRebias << 23);
  }
};

}  // namespace quantops
