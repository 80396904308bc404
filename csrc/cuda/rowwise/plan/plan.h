// A plan is the kernel launches that do a job. Making one touches neither a GPU nor the job's memory.
#pragma once

#include <string>
#include <vector>

#include "cuda/rowwise/plan/grids.h"
#include "quantops/gpu_facts.h"
#include "quantops/jobs.h"

namespace quantops::cuda {

// A fusion with no kernel runs as two or three jobs, which pass their values on at the start of scratch. The
// bytes are the same either way. A part has a bit for each of its stages.
enum class Part : uint8_t {
  kProducer = 1,
  kTransform = 2,
  kSink = 4,
  kBeforeSink = kProducer | kTransform,
  kAfterProducer = kTransform | kSink,
  kWhole = kProducer | kTransform | kSink,
};

Job part_of(const Job& job, Part part, char* scratch);

struct Step {
  int kernel;  // its index in the catalog
  Part part;
  bool is_twin;  // a part of the twin alone
  LaunchShape shape;
  AnyGrid grid;
};

struct Plan {
  std::vector<Step> steps;
  int64_t scratch_bytes = 0;
};

// Merges rows where that gives a faster plan.
void prepare(Job& job);

Plan make_plan(const Job& job, GpuFacts gpu);

// A line for each step, and one for the scratch.
std::vector<std::string> describe(const Job& job, const Plan& plan);
std::vector<std::string> row_wise_kernel_names();

}  // namespace quantops::cuda
