// Launching only obeys a plan.
#pragma once

#include <cuda_runtime.h>

#include "cuda/plan/plan.h"

namespace quantops::cuda {

struct Launch {
  const Job& job;
  const Step& step;
  char* scratch;
  cudaLaunchConfig_t config;
  int most_shared_bytes;
};

using Launcher = cudaError_t (*)(const Launch&);

// The catalog is compiled in this many parts, side by side.
inline constexpr int kCatalogParts = QUANTOPS_CATALOG_PARTS;

// Fills in one part of a table that has an entry for each kernel of the catalog.
template <int Index>
void add_launchers(Launcher* table);

}  // namespace quantops::cuda
