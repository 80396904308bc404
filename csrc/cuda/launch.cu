#include <atomic>
#include <climits>
#include <string>

#include "cuda/launch.cuh"
#include "info/errors.cuh"

namespace quantops::cuda {
namespace {

struct alignas(8) DeviceFacts {
  int multiprocessors;
  int code_path;
};

__global__ void probe() {}

// Any other error, such as an earlier kernel's fault, has nothing to do with the build.
void check(cudaError_t status, int device) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  const bool is_misfit = lacks_code(status) || status == cudaErrorInsufficientDriver;
  const std::string reason = is_misfit ? why_cuda_fails(device) : "";
  throw std::runtime_error(reason.empty() ? std::string("CUDA error: ") + cudaGetErrorString(status)
                                          : reason);
}

DeviceFacts facts_of(int device) {
  static std::atomic<DeviceFacts> known[INT8_MAX + 1];
  DeviceFacts facts = known[device].load(std::memory_order_relaxed);
  if (facts.multiprocessors != 0) return facts;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, probe), device);
  check(cudaDeviceGetAttribute(&facts.multiprocessors, cudaDevAttrMultiProcessorCount, device), device);
  facts.code_path = attributes.ptxVersion;
  known[device].store(facts, std::memory_order_relaxed);
  return facts;
}

}  // namespace

int multiprocessors(const Runtime& runtime) { return facts_of(runtime.device).multiprocessors; }

void launch_untyped(const Runtime& runtime, const void* kernel, int64_t blocks, dim3 threads,
                    void** arguments) {
  if (blocks > INT_MAX)
    throw std::runtime_error("expected under 2^31 thread blocks, got " + std::to_string(blocks));
  cudaLaunchAttribute overlap;
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  // The code decides, not the GPU: older code on a newer GPU has no wait in it.
  const unsigned attributes = facts_of(runtime.device).code_path >= 90 ? 1 : 0;
  const cudaLaunchConfig_t config = {dim3(static_cast<unsigned>(blocks)),       threads,  0,
                                     static_cast<cudaStream_t>(runtime.stream), &overlap, attributes};
  check(cudaLaunchKernelExC(&config, kernel, arguments), runtime.device);
}

}  // namespace quantops::cuda
