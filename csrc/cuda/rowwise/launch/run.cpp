// Plans a job, and launches the plan's steps.
#include <array>
#include <utility>

#include "cuda/rowwise/launch/launch.h"
#include "cuda/rowwise/plan/catalog.h"
#include "quantops/backend.h"

namespace quantops::cuda {
namespace {

template <int... Parts>
std::array<Launcher, kCatalog.size()> all_launchers(std::integer_sequence<int, Parts...>) {
  std::array<Launcher, kCatalog.size()> table;
  (add_launchers<Parts>(table.data()), ...);
  return table;
}

}  // namespace

void run(Job& job, Runtime& runtime) {
  static const auto launchers = all_launchers(std::make_integer_sequence<int, kCatalogParts>{});
  const Stream stream(runtime);
  prepare(job);
  const Plan plan = make_plan(job, stream.gpu());
  if (runtime.is_logging) {
    for (const std::string& line : describe(job, plan)) runtime.log(line);
  }
  char* scratch = plan.scratch_bytes == 0 ? nullptr : static_cast<char*>(runtime.scratch(plan.scratch_bytes));
  for (const Step& step : plan.steps) {
    const auto launch = [&](const Job& part) { launchers[step.kernel]({part, step, scratch, stream}); };
    step.part == Part::kWhole ? launch(job)
                              : launch(part_of(step.is_twin ? *job.twin : job, step.part, scratch));
  }
}

}  // namespace quantops::cuda
