// The plan of the wgmma kernel, which only sm_90a has.
#pragma once

#include "cuda/gemm/sm90/scheduler.h"
#include "cuda/gemm/sm90/tiles.h"
#include "cuda/runtime/launch_shape.h"
#include "quantops/gpu_facts.h"

namespace quantops::cuda::gemm::sm90 {

struct Kernel {
  int tile_m;
  DType dtype;
  Format format;
};

struct Plan {
  Kernel kernel;
  Schedule schedule;
  LaunchShape shape;
  // With split tiles, the kernel that adds their partial sums, and the room for those.
  std::optional<LaunchShape> reduction = {};
  int64_t scratch_bytes = 0;
};

std::optional<Plan> make_plan(const Gemm& gemm, Format format, GpuFacts gpu);
std::optional<Plan> make_plan(const GroupedGemm& grouped, Format format, GpuFacts gpu);

}  // namespace quantops::cuda::gemm::sm90
