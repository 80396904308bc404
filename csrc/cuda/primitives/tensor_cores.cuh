// Arithmetic on pairs of 16-bit floats. Code for GPUs before sm_80 has none, and is never planned.
#pragma once

#include "cuda/primitives/chunk.cuh"
#include "quantops/floats.h"

namespace quantops::cuda {

template <class T>
__device__ __forceinline__ uint32_t pair_of(float value) {
  const float both[] = {value, value};
  return T::pack(both);
}

template <class T>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, [[maybe_unused]] uint32_t b) {
#if __CUDA_ARCH__ >= 800
  constexpr uint32_t kNegativeZeros = 0x80008000;
  if constexpr (T::kId == DType::kBF16)
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(kNegativeZeros));
  else
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#endif
  return a;
}

// Adds the product of 16 rows and 8 columns, 16 values deep. Lane 4g + t gives two pairs each of rows g and
// g + 8 and of column g, and gets columns 2t and 2t + 1 of those two rows.
template <class T>
__device__ __forceinline__ void multiply_tiles([[maybe_unused]] float (&sums)[4],
                                               [[maybe_unused]] const uint32_t* upper,
                                               [[maybe_unused]] const uint32_t* lower,
                                               [[maybe_unused]] const uint32_t* column) {
#if __CUDA_ARCH__ >= 800
#define QUANTOPS_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(column[0]), "r"(column[1]))
  if constexpr (T::kId == DType::kBF16)
    QUANTOPS_MMA("bf16");
  else
    QUANTOPS_MMA("f16");
#undef QUANTOPS_MMA
#else
  __trap();
#endif
}

}  // namespace quantops::cuda
