// The kernel library's interface: run any family's problem on a device, and say how.
#pragma once

#include <string>
#include <vector>

#include "quantops/api.h"
#include "quantops/backward.h"
#include "quantops/gemm.h"
#include "quantops/gpu_facts.h"
#include "quantops/grouped_gemm.h"
#include "quantops/jobs.h"
#include "quantops/routing.h"
#include "quantops/runtime.h"

namespace quantops {

// A job has at least one row, and running it may merge its rows. `try_run` returns false, with nothing done,
// for a GEMM that is better left to the framework. Failures are thrown as std::exception.
namespace cpu {
QUANTOPS_API void run(Job& job, Runtime& runtime);
QUANTOPS_API bool try_run(const Gemm& gemm, Runtime& runtime);
QUANTOPS_API void run(const BackwardPass& pass, Runtime& runtime);
QUANTOPS_API void run(const Routing& routing, Runtime& runtime);
QUANTOPS_API const char* instruction_set();
}  // namespace cpu

namespace cuda {
QUANTOPS_API void run(Job& job, Runtime& runtime);
QUANTOPS_API bool try_run(const Gemm& gemm, Runtime& runtime);
QUANTOPS_API void run(const BackwardPass& pass, Runtime& runtime);
QUANTOPS_API void run(const Routing& routing, Runtime& runtime);
QUANTOPS_API void run(const GroupedGemm& grouped, Runtime& runtime);
}  // namespace cuda

// While a thread has one, its calls are planned for this GPU and logged here, but not run. That needs no GPU,
// nor a build with CUDA.
struct Rehearsal {
  QUANTOPS_API static Rehearsal*& current();
  QUANTOPS_API void run(Job& job, Runtime& runtime) const;
  QUANTOPS_API bool try_run(const Gemm& gemm, Runtime& runtime) const;
  QUANTOPS_API void run(const BackwardPass& pass, Runtime& runtime) const;
  QUANTOPS_API void run(const Routing& routing, Runtime& runtime) const;
  QUANTOPS_API void run(const GroupedGemm& grouped, Runtime& runtime) const;

  GpuFacts gpu;
  std::vector<std::string> lines;
};

}  // namespace quantops
