// The kernel library's interface: any source into one of three sinks.
#pragma once

#include <cstddef>

#include "quantops/api.h"
#include "quantops/jobs.h"

namespace quantops {

// What a back end borrows from the framework for one call.
class Runtime {
 public:
  using Task = void (*)(int64_t begin, int64_t end, void* state);

  int device = 0;
  void* stream = nullptr;

  // Memory on the call's device that lasts until the call returns, in stream order.
  virtual void* scratch(size_t bytes) = 0;
  virtual void parallel_for(int64_t count, int64_t grain, Task task, void* state) = 0;

 protected:
  ~Runtime() = default;
};

// Sources have at least one row. Failures are thrown as std::exception.
struct Backend {
  void (*store)(const Source&, Rows output, Runtime&);
  void (*quantize)(const Source&, const Quantization&, Runtime&);
  void (*quantize_static)(const Source&, const StaticQuantization&, Runtime&);
};

namespace cpu {
QUANTOPS_API const Backend& backend();
QUANTOPS_API const char* instruction_set();
}  // namespace cpu

namespace cuda {
QUANTOPS_API const Backend& backend();
}  // namespace cuda

}  // namespace quantops
