// A copy that is launched as the library's kernels are, with its wait or without.
#include "cuda/primitives/threads.cuh"
#include "cuda/runtime/stream.h"

namespace {

using namespace quantops;

struct OnlyAStream final : Runtime {
  void* scratch(size_t) override { return nullptr; }
  void parallel_for(int64_t, int64_t, Task, void*) override {}
  void log(const std::string&) override {}
};

__global__ void probe_kernel(cuda::NextKernel next, uint4* to, const uint4* from, size_t count, bool waits) {
  if (waits) cuda::wait_for_earlier_kernels(next);
  for (size_t i = threadIdx.x; i < count; i += blockDim.x) to[i] = __ldcg(from + i);
  cuda::wait_for_earlier_kernels(next);
}

int launch(uint4* to, const uint4* from, void* stream, size_t bytes, bool waits) {
  OnlyAStream runtime;
  runtime.stream = stream;
  cuda::Stream(runtime).launch({1, 256}, probe_kernel, to, from, bytes / sizeof(uint4), waits);
  return 0;
}

}  // namespace

extern "C" int waiting_copy(uint4* to, const uint4* from, void* stream, size_t bytes) {
  return launch(to, from, stream, bytes, true);
}

extern "C" int careless_copy(uint4* to, const uint4* from, void* stream, size_t bytes) {
  return launch(to, from, stream, bytes, false);
}
