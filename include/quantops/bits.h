// Bit casts and integer helpers for host and device.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>

// Always inlined, also because the CPU loops compile these headers once for each instruction set.
#if defined(__CUDACC__)
#define QUANTOPS_INLINE __host__ __device__ __forceinline__
#else
#define QUANTOPS_INLINE inline __attribute__((always_inline))
#endif

namespace quantops {

inline constexpr uint32_t kMagnitudeMask = 0x7FFFFFFF;
inline constexpr uint32_t kInfinityBits = 0x7F800000;
inline constexpr uint32_t kNanBits = 0x7FC00000;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kSmallestNormal = 0x1p-126f;
inline constexpr float kLargestFloat = 0x1.FFFFFEp127f;

QUANTOPS_INLINE uint32_t to_bits(float value) {
#if defined(__CUDA_ARCH__)
  return __float_as_uint(value);
#else
  return __builtin_bit_cast(uint32_t, value);
#endif
}

QUANTOPS_INLINE float from_bits(uint32_t bits) {
#if defined(__CUDA_ARCH__)
  return __uint_as_float(bits);
#else
  return __builtin_bit_cast(float, bits);
#endif
}

// These three pass a NaN in their first argument through.
template <class Number>
QUANTOPS_INLINE constexpr Number at_most(Number value, Number limit) {
  return limit < value ? limit : value;
}

template <class Number>
QUANTOPS_INLINE constexpr Number at_least(Number value, Number limit) {
  return value < limit ? limit : value;
}

template <class Number>
QUANTOPS_INLINE constexpr Number clamp(Number value, Number low, Number high) {
  return at_most(at_least(value, low), high);
}

// For positive bounds, in one comparison.
QUANTOPS_INLINE bool is_between(float value, float low, float high) {
  return to_bits(value) - to_bits(low) <= to_bits(high) - to_bits(low);
}

#if defined(__CUDACC__)
// Within one unit in the last place.
__device__ __forceinline__ float approximate_inverse(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
#endif

QUANTOPS_INLINE constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }

QUANTOPS_INLINE constexpr int64_t round_up(int64_t value, int64_t step) {
  return ceil_div(value, step) * step;
}

QUANTOPS_INLINE constexpr int ceil_log2(uint64_t value) {
  return std::bit_width(at_least<uint64_t>(value, 1) - 1);
}

}  // namespace quantops
