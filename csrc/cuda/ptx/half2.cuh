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
__device__ __forceinline__ uint32_t mov_x2(uint32_t word, int half) {
  if (half == 1)
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(word));
  else
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(word));
  return word;
}

template <class T>
__device__ __forceinline__ uint32_t fma_x2(uint32_t a, [[maybe_unused]] uint32_t b,
                                           [[maybe_unused]] uint32_t c) {
#if __CUDA_ARCH__ >= 800
  if constexpr (T::kId == DType::kBF16)
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
#endif
  return a;
}

// Before sm_90, bfloat16 has only the FMA. The assembler makes the plain instruction of it where there is
// one.
template <class T>
__device__ __forceinline__ uint32_t mul_x2(uint32_t a, uint32_t b) {
  constexpr uint32_t kNegativeZeros = 0x80008000;
  return fma_x2<T>(a, b, kNegativeZeros);
}

template <class T>
__device__ __forceinline__ uint32_t add_x2(uint32_t a, uint32_t b) {
  constexpr uint32_t kOnes = T::kId == DType::kBF16 ? 0x3F803F80 : 0x3C003C00;
  return fma_x2<T>(a, kOnes, b);
}

}  // namespace quantops::cuda::ptx
