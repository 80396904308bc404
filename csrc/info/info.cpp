#include "quantops/info.h"

#include <atomic>
#include <cstdlib>
#include <string_view>

namespace quantops {
namespace {

constexpr int kOldestCapability = 75;

std::string cuda_name(int version) {
  return "CUDA " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

std::string capability_name(int capability) {
  return std::to_string(capability / 10) + "." + std::to_string(capability % 10);
}

struct Driver {
  int version;
  const char* release;
};

// A driver runs code from any toolkit of its major version, but only unpacks this compression from 12.4 on.
Driver oldest_driver(const CudaBuild& build) {
  return build.version < 13000 ? Driver{12040, "550"} : Driver{13000, "580"};
}

bool is_set(const char* variable) {
  const char* setting = std::getenv(variable);
  return setting != nullptr && std::string_view(setting) == "1";
}

std::atomic<bool>& early_launch_setting() {
  static std::atomic<bool> is_on = is_set("QUANTOPS_EARLY_LAUNCH");
  return is_on;
}

}  // namespace

bool logs_plans() {
  static const bool is_on = is_set("QUANTOPS_LOG");
  return is_on;
}

bool early_launch() { return early_launch_setting().load(std::memory_order_relaxed); }

void set_early_launch(bool is_on) { early_launch_setting() = is_on; }

std::string why_cuda_fails(const CudaBuild& build, int driver, const std::optional<Gpu>& gpu) {
  if (build.version == 0) {
    return "this build of quantops is CPU-only, because nvcc was not found or QUANTOPS_CUDA was OFF. "
           "Install a release wheel, or reinstall with nvcc 12.8 or newer on PATH.";
  }

  const Driver oldest = oldest_driver(build);
  if (driver < oldest.version) {
    const std::string needs = "this build of quantops needs an NVIDIA driver for " +
                              cuda_name(oldest.version) + " (release " + oldest.release + " or newer), but ";
    if (driver == 0) return needs + "found no driver. Install one, or use CPU tensors.";
    return needs + "the driver here supports " + cuda_name(driver) +
           ". Upgrade the driver, or reinstall from source with an nvcc (12.8 or newer) that it supports.";
  }

  if (!gpu) return "the driver reports no such GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.";
  if (gpu->code_path != 0) return "";

  const std::string capability = capability_name(gpu->capability);
  const std::string found = gpu->name + " has compute capability " + capability;
  if (gpu->capability < kOldestCapability) {
    return found + ", and quantops needs " + capability_name(kOldestCapability) +
           " or newer. Use a newer GPU, or CPU tensors.";
  }
  if (!gpu->lacks_code) return "CUDA error: " + gpu->error;
  return found + ", and could not load this build of quantops, which holds " + build.architectures + " (" +
         gpu->error +
         "). If none of those fits, reinstall from source with TORCH_CUDA_ARCH_LIST=" + capability + ".";
}

std::string why_cuda_fails(int device) {
  return why_cuda_fails(cuda_build(), driver_version(), find_gpu(device));
}

}  // namespace quantops
