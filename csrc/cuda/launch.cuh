// Launching kernels so that each starts while the one before it finishes.
#pragma once

#include <cuda_runtime.h>

#include "quantops/backend.h"
#include "quantops/info.h"

namespace quantops::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kMostThreads = 1024;
inline constexpr unsigned kFullWarp = 0xFFFFFFFF;

// Programmatic dependent launch (PDL) lets the next kernel start before this one has written its results.
// Some libraries' kernels read their inputs before they wait, so by default only an operator's own next
// kernel may do that. Any other starts when this kernel's blocks have exited.
struct NextKernel {
  uint32_t may_start_early;

  static NextKernel ours(bool is_worthwhile = true) { return {is_worthwhile}; }
  static NextKernel anyones(bool is_worthwhile = true) { return {is_worthwhile && early_launch()}; }
};

// Every thread calls this before it reads or writes global memory. A branch around the trigger would make the
// compiler treat the warp as diverged.
__device__ __forceinline__ void wait_for_earlier_kernels([[maybe_unused]] NextKernel next) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{.reg .pred early; setp.ne.u32 early, %0, 0; griddepcontrol.wait;"
      " @early griddepcontrol.launch_dependents;}" ::"r"(next.may_start_early)
      : "memory");
#endif
}

// Work before the wait overlaps the kernel before, but compilers move it down to where it is used.
// A prefetch that never happens keeps the work on these addresses, and their parameters' cache misses, here.
// A branch would do that too, but the compiler would then treat the warp as diverged.
template <class... Pointers>
__device__ __forceinline__ void compute_now([[maybe_unused]] Pointers... addresses) {
#if __CUDA_ARCH__ >= 900
  const uintptr_t common = (reinterpret_cast<uintptr_t>(addresses) & ...);
  asm volatile(
      "{.reg .pred never; setp.eq.u64 never, %0, -1; @never prefetch.global.L2 [%0];}" ::"l"(common));
#endif
}

// The second argument of __launch_bounds__ that holds threads to this many registers, where the GPU has room
// for that many threads.
constexpr int blocks_with_registers(int threads, int registers) {
#if __CUDA_ARCH__ == 750
  constexpr int kResidentThreads = 1024;
#elif __CUDA_ARCH__ == 800 || __CUDA_ARCH__ / 100 == 9 || __CUDA_ARCH__ / 100 == 10
  constexpr int kResidentThreads = 2048;
#else
  constexpr int kResidentThreads = 1536;
#endif
  return registers == 0 ? 0 : at_most(65536 / registers, int{kResidentThreads}) / threads;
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
