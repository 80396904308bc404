// The arguments of a norm, checked and then described to the kernels.
#pragma once

#include "binding/checks.h"
#include "binding/registration.h"

namespace quantops::binding {

struct NormOptions {
  static constexpr const char* kKeywords =
      "Tensor? bias=None, float weight_offset=0., Tensor? mod_scale=None, Tensor? mod_shift=None";

  static NormOptions unbox(ArgumentReader& reader) {
    return {reader.keyword<const Tensor*>(), reader.keyword<double>(), reader.keyword<const Tensor*>(),
            reader.keyword<const Tensor*>()};
  }

  const Tensor* bias = nullptr;
  double weight_offset = 0;
  const Tensor* mod_scale = nullptr;
  const Tensor* mod_shift = nullptr;
};

class Norm {
 public:
  Norm(const Call& call, std::string_view name, const Tensor& x, std::string_view weight_name,
       const Tensor* weight, double eps, const NormOptions& options, bool centers);

  // Makes this the job's producer. Kernels write `sum` before they read the side operands.
  producers::Norm& produce(Call& call, Job& job, const Tensor& x, const Tensor* sum = nullptr) const;

 private:
  const Tensor* weight_;
  NormOptions options_;
  float eps_, weight_offset_;
  bool centers_;
};

}  // namespace quantops::binding
