#include <cuda_runtime.h>

#include <atomic>
#include <climits>
#include <stdexcept>

#include "cuda/runtime/early_edge.cuh"
#include "cuda/runtime/spreading.h"
#include "cuda/runtime/stream.h"
#include "info/errors.cuh"
#include "quantops/info.h"

namespace quantops::cuda {
namespace {

// A kernel has to ask for more than this.
constexpr int kDefaultSharedBytes = 48 << 10;
// A grid with more threads than this for each multiprocessor fills them all anyway.
constexpr int kMostThreadsToSpread = 1536;

struct alignas(8) DeviceFacts {
  int16_t multiprocessors, code_path;
  int shared_bytes;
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
  int multiprocessors = 0;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device), device);
  check(cudaDeviceGetAttribute(&facts.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), device);
  facts.multiprocessors = static_cast<int16_t>(multiprocessors);
  facts.code_path = static_cast<int16_t>(attributes.ptxVersion);
  known[device].store(facts, std::memory_order_relaxed);
  return facts;
}

// The dynamic shared memory to launch with, which the kernel is allowed from then on.
int grant_shared_bytes(const void* kernel, const LaunchShape& shape, bool starts_early, int device) {
  const DeviceFacts facts = facts_of(device);
  int bytes = shape.shared_bytes, static_bytes = 0;
  const int64_t threads = ceil_div(shape.blocks, facts.multiprocessors) * shape.threads_x * shape.threads_y;
  if (starts_early && bytes == 0 && threads <= kMostThreadsToSpread) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel), device);
    static_bytes = static_cast<int>(attributes.sharedSizeBytes);
    bytes = at_least(
        shared_bytes_to_spread(shape.blocks, {facts.multiprocessors, facts.shared_bytes, facts.code_path}) -
            static_bytes,
        0);
  }
  // Always the most, since other threads launch the kernel too.
  if (static_bytes + bytes > kDefaultSharedBytes)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               facts.shared_bytes - static_bytes),
          device);
  return bytes;
}

}  // namespace

Stream::Stream(const Runtime& runtime) : device_(runtime.device), stream_(runtime.stream) {
  const DeviceFacts facts = facts_of(device_);
  gpu_ = limited({facts.multiprocessors, facts.shared_bytes, facts.code_path});
}

void Stream::launch_untyped(const LaunchShape& shape, const void* kernel, void** arguments) const {
  const auto stream = static_cast<cudaStream_t>(stream_);
  // The code decides, not the GPU: older code on a newer GPU has no wait in it.
  const bool waits = gpu_.code_path >= 90;
  const cudaGraphNode_t predecessor = waits && shape.gains_by_early_edge ? only_predecessor(stream) : nullptr;
  // One of ours that signals the next kernel picks a better moment than its own launch.
  thread_local cudaGraphNode_t last_signalling = nullptr;
  const bool wants_early_edge =
      predecessor != nullptr && predecessor != last_signalling && allows_early_start(predecessor, stream);
  const int shared_bytes = grant_shared_bytes(kernel, shape, wants_early_edge, device_);
  const bool has_early_edge = wants_early_edge && follow(predecessor, stream, true);

  cudaLaunchAttribute overlap;
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {dim3(static_cast<unsigned>(shape.blocks)),
                                     dim3(shape.threads_x, shape.threads_y),
                                     static_cast<size_t>(shared_bytes),
                                     stream,
                                     &overlap,
                                     waits && !has_early_edge ? 1u : 0u};
  const cudaError_t status = cudaLaunchKernelExC(&config, kernel, arguments);
  // Otherwise the edge would go to someone else's kernel, which does not wait.
  if (status != cudaSuccess && has_early_edge) follow(predecessor, stream, false);
  check(status, device_);
  last_signalling = waits && shape.next_starts_early ? only_predecessor(stream) : nullptr;
}

}  // namespace quantops::cuda
