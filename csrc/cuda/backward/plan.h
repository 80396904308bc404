// Plans for backward passes. Making one touches neither a GPU nor the operands' memory.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cuda/backward/kernels.h"
#include "quantops/gpu_facts.h"

namespace quantops::cuda::backward {

struct ActivationPlan {
  ActivationKernel kernel;
  ChunkGrid grid;
  LaunchShape shape;
};

struct NormPlan {
  NormKernel kernel;
  LaunchShape shape;                  // each block is one part of the partial sums
  std::optional<LaunchShape> adding;  // those up
};

ActivationPlan make_plan(const ActivationBackward& pass, GpuFacts gpu);
NormPlan make_plan(const NormBackward& pass, GpuFacts gpu);

// A line for each launch.
std::vector<std::string> describe(const ActivationBackward& pass, const ActivationPlan& plan);
std::vector<std::string> describe(const NormBackward& pass, const NormPlan& plan);
std::vector<std::string> kernel_names();

}  // namespace quantops::cuda::backward
