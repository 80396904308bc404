// Where every family's kernels are launched.
#pragma once

#include <type_traits>

#include "cuda/runtime/launch_shape.h"
#include "quantops/gpu_facts.h"
#include "quantops/runtime.h"

namespace quantops::cuda {

// The CUDA stream of one call. Failures are thrown.
class Stream {
 public:
  explicit Stream(const Runtime& runtime);

  // What to plan for.
  const GpuFacts& gpu() const { return gpu_; }

  template <class... Parameters>
  void launch(const LaunchShape& shape, void (*kernel)(NextKernel, Parameters...),
              const std::type_identity_t<Parameters>&... arguments) const {
    const NextKernel next = {shape.next_starts_early};
    const void* pointers[] = {&next, &arguments...};
    launch_untyped(shape, reinterpret_cast<const void*>(kernel), const_cast<void**>(pointers));
  }

 private:
  void launch_untyped(const LaunchShape& shape, const void* kernel, void** arguments) const;

  int device_;
  void* stream_;
  GpuFacts gpu_;
};

}  // namespace quantops::cuda
