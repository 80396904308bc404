// Programmatic dependent launch. Code for GPUs before sm_90 has none.
#pragma once

#include <cstdint>

namespace quantops::cuda::ptx {

// A branch around the second instruction would make the compiler treat the warp as diverged.
__device__ __forceinline__ void griddepcontrol_wait_and_launch_dependents(
    [[maybe_unused]] uint32_t launches) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{.reg .pred early; setp.ne.u32 early, %0, 0; griddepcontrol.wait;"
      " @early griddepcontrol.launch_dependents;}" ::"r"(launches)
      : "memory");
#endif
}

}  // namespace quantops::cuda::ptx
