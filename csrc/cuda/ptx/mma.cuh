// One warp's tensor-core instruction. Code for GPUs before sm_80 has none, and is never planned.
#pragma once

#include "quantops/floats.h"

namespace quantops::cuda::ptx {

// Adds the product of 16 rows and 8 columns, 16 values deep. Lane 4g + t gives two pairs each of rows g and
// g + 8 and of column g, and gets columns 2t and 2t + 1 of those two rows.
template <class T>
__device__ __forceinline__ void mma_m16n8k16([[maybe_unused]] float (&sums)[4],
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

}  // namespace quantops::cuda::ptx
