// A GEMM's plan names a mainloop and its tiles. Making one touches neither a GPU nor the operands' memory.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "cuda/gemm/sm80/plan.h"
#include "cuda/gemm/sm90/plan.h"

namespace quantops::cuda::gemm {

using Plan = std::variant<sm80::Plan, sm90::Plan>;

// There is none for a GEMM that no kernel takes, or that cuBLAS does faster on decoded weights.
std::optional<Plan> make_plan(const Gemm& gemm, GpuFacts gpu, bool runs_sm90a);

// A line for each launch, and one for the scratch.
std::vector<std::string> describe(const Gemm& gemm, const Plan& plan);
std::vector<std::string> kernel_names();
std::string name_of(const sm80::Kernel& kernel);
std::string name_of(const sm90::Kernel& kernel);

}  // namespace quantops::cuda::gemm
