// A warpgroup's asynchronous tensor-core instructions. Only code for sm_90a has them.
#pragma once

#include "quantops/floats.h"

namespace quantops::cuda::ptx {

template <int Registers>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

// Orders earlier writes of registers before the next wgmma.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most `Pending` groups are in flight.
template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of an accumulator across a wait.
__device__ __forceinline__ void pin(float& accumulator) { asm volatile("" : "+f"(accumulator)::"memory"); }

// Describes rows of 128 bytes in shared memory, in the 128-byte swizzle, from this address on.
__device__ __forceinline__ uint64_t swizzled_descriptor(uint32_t shared) {
  constexpr uint64_t kLeadingOffset = 1ull << 16, kEightRowsApart = 1024ull / 16 << 32,
                     kSwizzle128 = 1ull << 62;
  return (shared >> 4 & 0x3FFF) | kLeadingOffset | kEightRowsApart | kSwizzle128;
}

#define QUANTOPS_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define QUANTOPS_NAMES_16 QUANTOPS_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define QUANTOPS_NAMES_32 \
  QUANTOPS_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define QUANTOPS_NAMES_48 \
  QUANTOPS_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define QUANTOPS_NAMES_64 \
  QUANTOPS_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define QUANTOPS_NAMES_80 \
  QUANTOPS_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define QUANTOPS_NAMES_96 \
  QUANTOPS_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define QUANTOPS_NAMES_128                                                                               \
  QUANTOPS_NAMES_96                                                                                      \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, " \
  "%113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define QUANTOPS_D8(i)                                                                        \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define QUANTOPS_D32(i) QUANTOPS_D8(i), QUANTOPS_D8(i + 8), QUANTOPS_D8(i + 16), QUANTOPS_D8(i + 24)
#define QUANTOPS_WGMMA_OF(type, n, d_names, a_and_b_names, ...)                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" n "k16.f32." type "." type " {" d_names \
               "}, " a_and_b_names ", 1, 1, 1, 0;"                                         \
               : __VA_ARGS__                                                               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define QUANTOPS_WGMMA(...)                 \
  if constexpr (T::kId == DType::kBF16)     \
    QUANTOPS_WGMMA_OF("bf16", __VA_ARGS__); \
  else                                      \
    QUANTOPS_WGMMA_OF("f16", __VA_ARGS__)

// Adds the product of 64 rows of A and N columns of B, 16 values deep. Each warp has 16 of the rows. Its lane
// 4g + t gives pair t of rows g and g + 8, and then their pair t + 4. `d[4j]` to `d[4j + 3]` are columns 8j +
// 2t and 8j + 2t + 1 of row g, and then of row g + 8.
template <class T, int N>
__device__ __forceinline__ void wgmma_m64k16(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b) {
  static_assert(N == 16 || (N % 32 == 0 && N <= 256 && N != 224));
  if constexpr (N == 16) {
    QUANTOPS_WGMMA("16", QUANTOPS_NAMES_8, "{%8, %9, %10, %11}, %12", QUANTOPS_D8(0));
  }
  if constexpr (N == 32) {
    QUANTOPS_WGMMA("32", QUANTOPS_NAMES_16, "{%16, %17, %18, %19}, %20", QUANTOPS_D8(0), QUANTOPS_D8(8));
  }
  if constexpr (N == 64) {
    QUANTOPS_WGMMA("64", QUANTOPS_NAMES_32, "{%32, %33, %34, %35}, %36", QUANTOPS_D32(0));
  }
  if constexpr (N == 96) {
    QUANTOPS_WGMMA("96", QUANTOPS_NAMES_48, "{%48, %49, %50, %51}, %52", QUANTOPS_D32(0), QUANTOPS_D8(32),
                   QUANTOPS_D8(40));
  }
  if constexpr (N == 128) {
    QUANTOPS_WGMMA("128", QUANTOPS_NAMES_64, "{%64, %65, %66, %67}, %68", QUANTOPS_D32(0), QUANTOPS_D32(32));
  }
  if constexpr (N == 160) {
    QUANTOPS_WGMMA("160", QUANTOPS_NAMES_80, "{%80, %81, %82, %83}, %84", QUANTOPS_D32(0), QUANTOPS_D32(32),
                   QUANTOPS_D8(64), QUANTOPS_D8(72));
  }
  if constexpr (N == 192) {
    QUANTOPS_WGMMA("192", QUANTOPS_NAMES_96, "{%96, %97, %98, %99}, %100", QUANTOPS_D32(0), QUANTOPS_D32(32),
                   QUANTOPS_D32(64));
  }
  if constexpr (N == 256) {
    QUANTOPS_WGMMA("256", QUANTOPS_NAMES_128, "{%128, %129, %130, %131}, %132", QUANTOPS_D32(0),
                   QUANTOPS_D32(32), QUANTOPS_D32(64), QUANTOPS_D32(96));
  }
}

#undef QUANTOPS_WGMMA
#undef QUANTOPS_WGMMA_OF

}  // namespace quantops::cuda::ptx
