// The kernel library's interface: run a job on a device, and say how.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "quantops/api.h"
#include "quantops/jobs.h"

namespace quantops {

// What a back end borrows from the framework for one call.
class Runtime {
 public:
  using Task = void (*)(int64_t begin, int64_t end, void* state);

  int device = 0;
  void* stream = nullptr;
  bool is_logging = false;

  // Memory on the call's device that lasts until the call returns, in stream order.
  virtual void* scratch(size_t bytes) = 0;
  virtual void parallel_for(int64_t count, int64_t grain, Task task, void* state) = 0;
  virtual void log(const std::string& line) = 0;

 protected:
  ~Runtime() = default;
};

// A job has at least one row. Running it may merge its rows. Failures are thrown as std::exception.
// Running returns false, with nothing done, for a product that is better left to the framework.
namespace cpu {
QUANTOPS_API bool run(Job& job, Runtime& runtime);
QUANTOPS_API const char* instruction_set();
}  // namespace cpu

namespace cuda {
QUANTOPS_API bool run(Job& job, Runtime& runtime);
}  // namespace cuda

// While a thread has one, its calls are planned for a GPU of this size and logged here, but not run. That
// needs no GPU, nor a build with CUDA.
struct Rehearsal {
  QUANTOPS_API static Rehearsal*& current();
  QUANTOPS_API bool plan(Job& job, Runtime& runtime) const;

  int multiprocessors;
  std::vector<std::string> lines;
};

}  // namespace quantops
