// Launching kernels so that each starts while the one before it finishes.
#pragma once

#include <cuda_runtime.h>

#include "quantops/backend.h"

namespace quantops::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kFullWarp = 0xFFFFFFFF;

// Every thread calls this before it reads or writes global memory.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Work before the wait overlaps the kernel before, but compilers move it down to where it is used.
// A test that never passes keeps the work on these addresses, and their parameters' cache misses, up here.
template <class... Pointers>
__device__ __forceinline__ void wait_for_earlier_kernels([[maybe_unused]] Pointers... addresses) {
#if __CUDA_ARCH__ >= 900
  if ((reinterpret_cast<uintptr_t>(addresses) & ...) >> 32 == UINT32_MAX) __trap();
#endif
  wait_for_earlier_kernels();
}

int multiprocessors(const Runtime& runtime);

void launch_untyped(const Runtime& runtime, const void* kernel, int64_t blocks, dim3 threads,
                    void** arguments);

template <class... Parameters>
void launch(const Runtime& runtime, void (*kernel)(Parameters...), int64_t blocks, dim3 threads,
            const std::type_identity_t<Parameters>&... arguments) {
  const void* pointers[] = {&arguments...};
  launch_untyped(runtime, reinterpret_cast<const void*>(kernel), blocks, threads,
                 const_cast<void**>(pointers));
}

}  // namespace quantops::cuda
