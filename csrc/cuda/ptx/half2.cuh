// Arithmetic on pairs of 16-bit floats. Code for GPUs before sm_80 has none, and is never planned.
#pragma once

#include "quantops/floats.h"

namespace quantops::cuda::ptx {

template <class T>
__device__ __forceinline__ uint32_t cvt_x2(float value) {
  const float both[] = {value, value};
  return T::pack(both);
}

// One half of a word in both halves. The instruction that reads it does this for free.
template <bool IsHigh>
__device__ __forceinline__ uint32_t mov_x2(uint32_t word) {
  if constexpr (IsHigh)
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(word));
  else
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(word));
  return word;
}

template <class T>
__device__ __forceinline__ uint32_t mul_x2(uint32_t a, [[maybe_unused]] uint32_t b) {
#if __CUDA_ARCH__ >= 900
  if constexpr (T::kId == DType::kBF16) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
#elif __CUDA_ARCH__ >= 800
  constexpr uint32_t kNegativeZeros = 0x80008000;
  if constexpr (T::kId == DType::kBF16)
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(kNegativeZeros));
  else
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#endif
  return a;
}

template <class T>
__device__ __forceinline__ uint32_t add_x2(uint32_t a, [[maybe_unused]] uint32_t b) {
#if __CUDA_ARCH__ >= 800
  constexpr uint32_t kOnes = 0x3F803F80;
  if constexpr (T::kId == DType::kBF16)
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(kOnes), "r"(b));
  else
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#endif
  return a;
}

}  // namespace quantops::cuda::ptx
