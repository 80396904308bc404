// Plans a job, and launches the plan's steps.
#include <atomic>
#include <climits>
#include <utility>

#include "cuda/launch/launch.h"
#include "cuda/plan/catalog.h"
#include "info/errors.cuh"
#include "quantops/backend.h"
#include "quantops/info.h"

namespace quantops::cuda {
namespace {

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

template <int... Parts>
std::array<Launcher, kCatalog.size()> all_launchers(std::integer_sequence<int, Parts...>) {
  std::array<Launcher, kCatalog.size()> table;
  (add_launchers<Parts>(table.data()), ...);
  return table;
}

}  // namespace

bool run(Job& job, Runtime& runtime) {
  static const auto launchers = all_launchers(std::make_integer_sequence<int, kCatalogParts>{});
  const DeviceFacts facts = facts_of(runtime.device);
  prepare(job);
  const Plan plan =
      make_plan(job, {facts.multiprocessors, facts.code_path, facts.shared_bytes, early_launch()});
  if (plan.steps.empty()) return false;
  if (runtime.is_logging) {
    for (const std::string& line : describe(job, plan)) runtime.log(line);
  }
  char* scratch = plan.scratch_bytes == 0 ? nullptr : static_cast<char*>(runtime.scratch(plan.scratch_bytes));

  cudaLaunchAttribute overlap;
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  // The code decides, not the GPU: older code on a newer GPU has no wait in it.
  const unsigned attributes = facts.code_path >= 90 ? 1 : 0;
  for (const Step& step : plan.steps) {
    const cudaLaunchConfig_t config = {dim3(static_cast<unsigned>(step.blocks)),
                                       dim3(step.threads_x, step.threads_y),
                                       static_cast<size_t>(step.shared_bytes),
                                       static_cast<cudaStream_t>(runtime.stream),
                                       &overlap,
                                       attributes};
    const auto launch = [&](const Job& part) {
      return launchers[step.kernel]({part, step, scratch, config, facts.shared_bytes});
    };
    check(step.part == Part::kWhole ? launch(job)
                                    : launch(part_of(step.is_twin ? *job.twin : job, step.part, scratch)),
          runtime.device);
  }
  return true;
}

}  // namespace quantops::cuda
