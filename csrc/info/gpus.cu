// Asks the CUDA runtime about the driver and the GPUs.
#include <cuda_runtime.h>

#include "info/errors.cuh"
#include "quantops/info.h"

namespace quantops {
namespace {

// Compiled for the same architectures as the real kernels, so it loads exactly where they do.
__global__ void probe() {}

cudaError_t load_probe(int device, cudaFuncAttributes& attributes) {
  int previous = device;
  cudaError_t status = cudaGetDevice(&previous);
  if (status == cudaSuccess) status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, probe);
  if (previous != device) cudaSetDevice(previous);
  return status;
}

}  // namespace

CudaBuild cuda_build() { return {CUDART_VERSION, QUANTOPS_ARCHITECTURES}; }

int driver_version() {
  int version = 0;
  return succeeded(cudaDriverGetVersion(&version)) ? version : 0;
}

int gpu_count() {
  int count = 0;
  return succeeded(cudaGetDeviceCount(&count)) ? count : 0;
}

std::optional<Gpu> find_gpu(int device) {
  cudaDeviceProp properties;
  if (!succeeded(cudaGetDeviceProperties(&properties, device))) return std::nullopt;

  Gpu gpu;
  gpu.name = properties.name;
  gpu.capability = properties.major * 10 + properties.minor;
  cudaFuncAttributes attributes{};
  if (const cudaError_t status = load_probe(device, attributes); succeeded(status)) {
    gpu.code_path = attributes.ptxVersion;
  } else {
    gpu.error = cudaGetErrorString(status);
    gpu.lacks_code = lacks_code(status);
  }
  return gpu;
}

}  // namespace quantops
