// What the kernel library was built with, and what can run on this machine.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "quantops/api.h"

namespace quantops {

// CUDA versions are in CUDA's own form: 13000 is 13.0.
struct CudaBuild {
  int version = 0;            // 0 in a CPU-only build
  std::string architectures;  // "sm_80 sm_90 compute_90"
};

struct Gpu {
  std::string name;
  int capability = 0;  // 90 is 9.0
  int code_path = 0;   // the capability that the kernels it would run were written for; 0 if it can run none
  std::string error;   // CUDA's words for why it can run none
  bool lacks_code = true;  // whether the build is to blame for that, and not the GPU's state
};

QUANTOPS_API CudaBuild cuda_build();

// The CUDA kernels of each family, as plans name them.
QUANTOPS_API std::map<std::string, std::vector<std::string>> kernel_names();

// Whether QUANTOPS_LOG is set.
QUANTOPS_API bool logs_plans();

// Whether the kernel after an operator may start before the operator's results are written. It starts as
// QUANTOPS_EARLY_LAUNCH says; the benchmark sets it, to time both ways in one process.
QUANTOPS_API bool early_launch();
QUANTOPS_API void set_early_launch(bool is_on);

// The newest CUDA that the driver supports; 0 with no driver, and in a CPU-only build.
QUANTOPS_API int driver_version();

QUANTOPS_API int gpu_count();

// Creates the device's context if it has none.
QUANTOPS_API std::optional<Gpu> find_gpu(int device);

// Empty when kernels can run on `device`. Otherwise what was found, what is supported and the remedy.
QUANTOPS_API std::string why_cuda_fails(int device);

// The same, for a machine that is described rather than probed.
QUANTOPS_API std::string why_cuda_fails(const CudaBuild& build, int driver, const std::optional<Gpu>& gpu);

}  // namespace quantops
