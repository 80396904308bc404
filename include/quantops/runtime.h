#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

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

}  // namespace quantops
