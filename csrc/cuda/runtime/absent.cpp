// The CUDA back end of a CPU-only build: it says why there is none.
#include <stdexcept>

#include "quantops/backend.h"
#include "quantops/info.h"

namespace quantops::cuda {

void run(Job&, Runtime&) { throw std::runtime_error(why_cuda_fails(0)); }

bool try_run(const Gemm&, Runtime&) { throw std::runtime_error(why_cuda_fails(0)); }

void run(const BackwardPass&, Runtime&) { throw std::runtime_error(why_cuda_fails(0)); }

void run(const Routing&, Runtime&) { throw std::runtime_error(why_cuda_fails(0)); }

void run(const GroupedGemm&, Runtime&) { throw std::runtime_error(why_cuda_fails(0)); }

}  // namespace quantops::cuda
