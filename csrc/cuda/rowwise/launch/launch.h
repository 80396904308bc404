// Launching only obeys a plan.
#pragma once

#include "cuda/rowwise/plan/plan.h"
#include "cuda/runtime/stream.h"

namespace quantops::cuda {

struct Launch {
  const Job& job;
  const Step& step;
  char* scratch;
  const Stream& stream;
};

using Launcher = void (*)(const Launch&);

// The catalog is compiled in this many parts, side by side.
inline constexpr int kCatalogParts = QUANTOPS_CATALOG_PARTS;

// Fills in one part of a table that has an entry for each kernel of the catalog.
template <int Index>
void add_launchers(Launcher* table);

}  // namespace quantops::cuda
