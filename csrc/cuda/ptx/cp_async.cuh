// Copies to shared memory that hold no register while they are in flight. Code for GPUs before sm_80 has
// none.
#pragma once

#include <cstdint>

namespace quantops::cuda::ptx {

// Copies an aligned range, or writes zeros and reads nothing. Ranges of 16 bytes pass L1 by.
template <int Size>
__device__ __forceinline__ void cp_async([[maybe_unused]] char* shared, [[maybe_unused]] const char* global,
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

// Makes one group of the copies that this thread has started since the last.
__device__ __forceinline__ void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;");
#endif
}

// Waits until at most `Pending` groups are in flight.
template <int Pending>
__device__ __forceinline__ void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

}  // namespace quantops::cuda::ptx
