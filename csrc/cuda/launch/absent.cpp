// The CUDA back end of a CPU-only build: it says why there is none.
#include <stdexcept>

#include "quantops/backend.h"
#include "quantops/info.h"

namespace quantops::cuda {

bool run(Job&, Runtime&) { throw std::runtime_error(why_cuda_fails(0)); }

}  // namespace quantops::cuda
