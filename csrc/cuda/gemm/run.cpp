// Plans a GEMM, and hands it to the plan's mainloop.
#include "cuda/gemm/plan.h"
#include "cuda/gemm/sm80/launch.h"
#include "cuda/gemm/sm90/launch.h"
#include "quantops/backend.h"

namespace quantops::cuda {

bool try_run(const Gemm& problem, Runtime& runtime) {
  const Stream stream(runtime);
  const std::optional<gemm::Plan> plan =
      gemm::make_plan(problem, stream.gpu(), gemm::sm90::is_runnable(stream.gpu(), runtime.device));
  if (!plan) return false;
  if (runtime.is_logging) {
    for (const std::string& line : gemm::describe(problem, *plan)) runtime.log(line);
  }
  if (const auto* by_wgmma = std::get_if<gemm::sm90::Plan>(&*plan))
    launch(problem, *by_wgmma, stream, runtime);
  else
    launch(problem, std::get<gemm::sm80::Plan>(*plan), stream);
  return true;
}

}  // namespace quantops::cuda
