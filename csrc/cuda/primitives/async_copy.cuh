// Copies to shared memory that hold no register while they are in flight. Code for GPUs before sm_80 has
// none.
#pragma once

#include "cuda/primitives/memory.cuh"

namespace quantops::cuda {

// Copies an aligned range, or writes zeros and reads nothing. Ranges of 16 bytes pass L1 by.
template <int Size>
__device__ __forceinline__ void start_copy([[maybe_unused]] char* shared, [[maybe_unused]] const char* global,
                                           [[maybe_unused]] bool is_zeros,
                                           [[maybe_unused]] bool is_wanted = true) {
#if __CUDA_ARCH__ >= 800
#define QUANTOPS_COPY(cache)                                                              \
  asm volatile(                                                                           \
      "{.reg .pred zeros, wanted; setp.ne.u32 zeros, %3, 0; setp.ne.u32 wanted, %4, 0;"   \
      " @wanted cp.async." cache ".shared.global.L2::128B [%0], [%1], %2, zeros;}" ::"r"( \
          static_cast<uint32_t>(__cvta_generic_to_shared(shared))),                       \
      "l"(global), "n"(Size), "r"(uint32_t{is_zeros}), "r"(uint32_t{is_wanted}))
  if constexpr (Size == 16)
    QUANTOPS_COPY("cg");
  else
    QUANTOPS_COPY("ca");
#undef QUANTOPS_COPY
#endif
}

// Makes one batch of the copies that this thread has started since the last.
__device__ __forceinline__ void end_batch_of_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;");
#endif
}

template <int Batches>
__device__ __forceinline__ void wait_for_all_copies_but() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Batches) : "memory");
#endif
}

template <class Value>
__device__ __forceinline__ Value shared_at(const char* address) {
  __builtin_assume(__isShared(address));
  return *reinterpret_cast<const Value*>(address);
}

// Keeps the compiler from working an address out again in every turn of a loop.
__device__ __forceinline__ const char* kept_in_registers(const char* address) {
  asm volatile("" : "+l"(address));
  return address;
}

}  // namespace quantops::cuda
