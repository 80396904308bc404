// What a planner knows of a GPU.
#pragma once

#include "quantops/api.h"

namespace quantops {

struct GpuFacts {
  int multiprocessors;
  int shared_bytes;  // the most for one block
  int code_path;     // the compute capability that the GPU's kernels were written for
};

// From now on, launches in this process are planned for no more than these. Zero lifts a limit. Tests use it
// to run a smaller GPU's plans on a large one.
QUANTOPS_API void limit_gpus(GpuFacts most);
GpuFacts limited(GpuFacts gpu);

}  // namespace quantops
