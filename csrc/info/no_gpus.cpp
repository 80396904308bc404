// What a CPU-only build answers in place of gpus.cu.
#include "quantops/info.h"

namespace quantops {

CudaBuild cuda_build() { return {}; }

int driver_version() { return 0; }

int gpu_count() { return 0; }

std::optional<Gpu> find_gpu(int) { return std::nullopt; }

}  // namespace quantops
