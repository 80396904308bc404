// Slow producers for the dependent-launch tests. They write late, so a consumer that touches memory before it
// waits gets caught.
#include <cuda_runtime.h>

#include <cstddef>

namespace {

constexpr long long kDelayCycles = 60'000;

// Only the last block writes.
__global__ void late_copy_kernel(uint4* to, const uint4* from, size_t count, bool signals) {
#if __CUDA_ARCH__ >= 900
  if (signals) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
  for (const long long start = clock64(); clock64() - start < kDelayCycles;) {
  }
  if (blockIdx.x + 1 != gridDim.x) return;
  for (size_t i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}

int launch(uint4* to, const uint4* from, cudaStream_t stream, size_t bytes, int blocks, bool signals) {
  late_copy_kernel<<<blocks, 512, 0, stream>>>(to, from, bytes / sizeof(uint4), signals);
  return cudaGetLastError();
}

}  // namespace

// Lets the next kernel start at once.
extern "C" int signalling_copy(uint4* to, const uint4* from, cudaStream_t stream, size_t bytes) {
  return launch(to, from, stream, bytes, 1, true);
}

// Knows nothing of dependent launch.
extern "C" int slow_copy(uint4* to, const uint4* from, cudaStream_t stream, size_t bytes) {
  return launch(to, from, stream, bytes, 1, false);
}

// The same in more blocks than any GPU holds.
extern "C" int crowded_copy(uint4* to, const uint4* from, cudaStream_t stream, size_t bytes) {
  return launch(to, from, stream, bytes, 1500, false);
}

extern "C" int set_bytes(uint4* to, const uint4*, cudaStream_t stream, size_t bytes) {
  return cudaMemsetAsync(to, 0x5A, bytes, stream);
}
