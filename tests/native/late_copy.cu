// A slow producer for the dependent-launch test. It lets the next kernel start at once and writes
// late, so a consumer that touches memory before it waits gets caught.
#include <cuda_runtime.h>

#include <cstddef>

namespace {

constexpr long long kDelayCycles = 60'000;

__global__ void late_copy_kernel(uint4* to, const uint4* from, size_t count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
  for (const long long start = clock64(); clock64() - start < kDelayCycles;) {
  }
  for (size_t i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}

}  // namespace

extern "C" int late_copy(uint4* to, const uint4* from, cudaStream_t stream, size_t bytes) {
  late_copy_kernel<<<1, 512, 0, stream>>>(to, from, bytes / sizeof(uint4));
  return cudaGetLastError();
}
