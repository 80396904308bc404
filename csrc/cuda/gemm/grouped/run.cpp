// Plans a grouped GEMM, and launches the plan.
#include "cuda/gemm/grouped/launch.h"
#include "cuda/gemm/sm90/launch.h"
#include "quantops/backend.h"

namespace quantops::cuda {

void run(const GroupedGemm& grouped, Runtime& runtime) {
  const Stream stream(runtime);
  const gemm::grouped::Plan plan =
      gemm::grouped::make_plan(grouped, stream.gpu(), gemm::sm90::is_runnable(stream.gpu(), runtime.device));
  if (runtime.is_logging) {
    for (const std::string& line : describe(grouped, plan)) runtime.log(line);
  }
  gemm::grouped::launch(grouped, plan, stream, runtime);
}

}  // namespace quantops::cuda
