// Plans a backward pass, and launches it.
#include "cuda/backward/launch.h"
#include "quantops/backend.h"

namespace quantops::cuda {
namespace {

auto logged_plan(const auto& pass, const Stream& stream, Runtime& runtime) {
  const auto plan = backward::make_plan(pass, stream.gpu());
  if (runtime.is_logging) {
    for (const std::string& line : backward::describe(pass, plan)) runtime.log(line);
  }
  return plan;
}

}  // namespace

void run(const BackwardPass& pass, Runtime& runtime) {
  const Stream stream(runtime);
  if (const auto* activation = std::get_if<ActivationBackward>(&pass))
    return backward::launch(*activation, logged_plan(*activation, stream, runtime), stream);
  const auto& norm = std::get<NormBackward>(pass);
  const backward::NormPlan plan = logged_plan(norm, stream, runtime);
  void* scratch = plan.adding ? runtime.scratch(PartialSums::bytes(norm, plan.shape.blocks)) : nullptr;
  backward::launch(norm, plan, PartialSums(norm, plan.shape.blocks, scratch), stream);
}

}  // namespace quantops::cuda
