// Every family's plans and kernels, shown without a GPU.
#include "cuda/backward/plan.h"
#include "cuda/gemm/plan.h"
#include "cuda/routing/plan.h"
#include "cuda/rowwise/plan/plan.h"
#include "quantops/backend.h"
#include "quantops/info.h"

namespace quantops {

Rehearsal*& Rehearsal::current() {
  thread_local Rehearsal* rehearsal = nullptr;
  return rehearsal;
}

void Rehearsal::run(Job& job, Runtime& runtime) const {
  cuda::prepare(job);
  for (const std::string& line : describe(job, cuda::make_plan(job, gpu))) runtime.log(line);
}

bool Rehearsal::try_run(const Gemm& gemm, Runtime& runtime) const {
  const auto plan = cuda::gemm::make_plan(gemm, gpu, gpu.code_path == 90);
  if (!plan) return false;
  for (const std::string& line : cuda::gemm::describe(gemm, *plan)) runtime.log(line);
  return true;
}

void Rehearsal::run(const BackwardPass& pass, Runtime& runtime) const {
  const auto describe = [&](const auto& each) {
    return cuda::backward::describe(each, cuda::backward::make_plan(each, gpu));
  };
  for (const std::string& line : std::visit(describe, pass)) runtime.log(line);
}

void Rehearsal::run(const Routing& routing, Runtime& runtime) const {
  const auto describe = [](const auto& each) {
    return cuda::routing::describe(each, cuda::routing::make_plan(each));
  };
  runtime.log(std::visit(describe, routing));
}

std::map<std::string, std::vector<std::string>> kernel_names() {
  return {{"row-wise", cuda::row_wise_kernel_names()},
          {"GEMM", cuda::gemm::kernel_names()},
          {"backward", cuda::backward::kernel_names()},
          {"routing", cuda::routing::kernel_names()}};
}

}  // namespace quantops
