// Plans a routing kernel, and launches it.
#include "cuda/routing/launch.h"
#include "quantops/backend.h"

namespace quantops::cuda {

void run(const Routing& problem, Runtime& runtime) {
  const Stream stream(runtime);
  std::visit(
      [&](const auto& each) {
        const auto plan = routing::make_plan(each);
        if (runtime.is_logging) runtime.log(routing::describe(each, plan));
        routing::launch(each, plan, stream);
      },
      problem);
}

}  // namespace quantops::cuda
