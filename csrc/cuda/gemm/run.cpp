// Plans a GEMM, and hands it to the plan's mainloop.
#include "cuda/gemm/plan.h"
#include "cuda/gemm/sm80/launch.h"
#include "quantops/backend.h"

namespace quantops::cuda {

bool try_run(const Gemm& problem, Runtime& runtime) {
  const Stream stream(runtime);
  const std::optional<gemm::Plan> plan = gemm::make_plan(problem, stream.gpu());
  if (!plan) return false;
  if (runtime.is_logging) {
    for (const std::string& line : gemm::describe(problem, *plan)) runtime.log(line);
  }
  launch(problem, *plan, stream);
  return true;
}

}  // namespace quantops::cuda
