// Warps, registers, and starting a kernel while the one before it finishes.
#pragma once

#include "cuda/ptx/griddepcontrol.cuh"
#include "cuda/runtime/launch_shape.h"
#include "quantops/bits.h"

namespace quantops::cuda {

inline constexpr unsigned kFullWarp = 0xFFFFFFFF;

// Every thread calls this before it reads or writes global memory.
__device__ __forceinline__ void wait_for_earlier_kernels(NextKernel next) {
  ptx::griddepcontrol_wait_and_launch_dependents(next.starts_early);
}

// A value that depends on each of these addresses, for `compute_now`.
template <class... Pointers>
__device__ __forceinline__ const char* all_of(Pointers... addresses) {
  return reinterpret_cast<const char*>((reinterpret_cast<uintptr_t>(addresses) & ...));
}

// Work before the wait overlaps the kernel before, but compilers move it down to where it is used.
// A prefetch that never happens keeps the work on these addresses, and their parameters' cache misses, here.
// A branch would do that too, but the compiler would then treat the warp as diverged.
template <class... Pointers>
__device__ __forceinline__ void compute_now([[maybe_unused]] Pointers... addresses) {
#if __CUDA_ARCH__ >= 900
  asm volatile("{.reg .pred never; setp.eq.u64 never, %0, -1; @never prefetch.global.L2 [%0];}" ::"l"(
      all_of(addresses...)));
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

}  // namespace quantops::cuda
