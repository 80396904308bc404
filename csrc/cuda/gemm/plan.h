// A GEMM's plan names a mainloop and its tiles. Making one touches neither a GPU nor the operands' memory.
#pragma once

#include <string>
#include <vector>

#include "cuda/gemm/sm80/plan.h"

namespace quantops::cuda::gemm {

using Plan = sm80::Plan;

// There is none for a GEMM that no kernel takes, or that cuBLAS does faster on decoded weights.
std::optional<Plan> make_plan(const Gemm& gemm, GpuFacts gpu);

// A line for each launch.
std::vector<std::string> describe(const Gemm& gemm, const Plan& plan);
std::vector<std::string> kernel_names();

}  // namespace quantops::cuda::gemm
