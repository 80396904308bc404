// Bringing memory into a cache ahead of its use.
#pragma once

#include <cstdint>

namespace quantops::cuda::ptx {

// L2 is coherent, so this is safe even while an earlier kernel may still write there.
__device__ __forceinline__ void prefetch_l2(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ void prefetch_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Loads an unsigned integer, and has L2 fetch the 256 bytes around it.
template <class Unsigned>
__device__ __forceinline__ uint32_t ld_with_l2_prefetch(const char* address) {
  uint32_t value;
  if constexpr (sizeof(Unsigned) == 1)
    asm volatile("ld.global.L2::256B.u8 %0, [%1];" : "=r"(value) : "l"(address));
  if constexpr (sizeof(Unsigned) == 2)
    asm volatile("ld.global.L2::256B.u16 %0, [%1];" : "=r"(value) : "l"(address));
  if constexpr (sizeof(Unsigned) == 4)
    asm volatile("ld.global.L2::256B.u32 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
}

}  // namespace quantops::cuda::ptx
