// The byte permutation with all four bits of each selector, of which __byte_perm passes on three.
#pragma once

#include <cstdint>

namespace quantops::cuda::ptx {

// A selector with its top bit set fills a byte with the sign of the one that it picks.
__device__ __forceinline__ uint32_t prmt(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selectors));
  return picked;
}

}  // namespace quantops::cuda::ptx
