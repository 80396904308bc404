// A careless consumer for the dependent-launch test. It may start before the kernel ahead of it has
// finished, and reads that kernel's results before it waits, as some libraries' kernels do.
#include <cuda_runtime.h>

#include <cstddef>

namespace {

// Backwards, to start on what was written last.
__global__ void early_copy_kernel(uint4* to, const uint4* from, size_t count) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    to[count - 1 - i] = __ldcg(from + count - 1 - i);
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace

extern "C" int early_copy(uint4* to, const uint4* from, cudaStream_t stream, size_t bytes) {
  cudaLaunchAttribute overlap;
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {dim3(264), dim3(256), 0, stream, &overlap, 1};
  return cudaLaunchKernelEx(&config, early_copy_kernel, to, from, bytes / sizeof(uint4));
}
