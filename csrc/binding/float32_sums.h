// Makes torch's matrix products add in float32, whatever its flags say.
#pragma once

#include <ATen/Context.h>

#include <mutex>

namespace quantops::binding {

// cuBLAS's flags for 16-bit products belong to the process. They are read as a product is launched, so they
// are changed only for that long, and by one thread at a time.
class Float32Sums {
 public:
  Float32Sums() {
    context_.setAllowFP16AccumulationCuBLAS(false);
    context_.setAllowFP16ReductionCuBLAS(false, splits(float16_));
    context_.setAllowBF16ReductionCuBLAS(false, splits(bfloat16_));
  }

  ~Float32Sums() {
    context_.setAllowFP16AccumulationCuBLAS(accumulates_in_float16_);
    context_.setAllowFP16ReductionCuBLAS(reduces(float16_), splits(float16_));
    context_.setAllowBF16ReductionCuBLAS(reduces(bfloat16_), splits(bfloat16_));
  }

 private:
  using Option = at::CuBLASReductionOption;

  static bool reduces(Option option) { return option == Option::AllowReducedPrecisionWithSplitK; }
  static bool splits(Option option) { return option != Option::DisallowReducedPrecisionDisallowSplitK; }

  static inline std::mutex mutex_;
  const std::lock_guard<std::mutex> lock_{mutex_};
  const at::NoTF32Guard no_tf32_;
  at::Context& context_ = at::globalContext();
  const bool accumulates_in_float16_ = context_.allowFP16AccumulationCuBLAS();
  const Option float16_ = context_.allowFP16ReductionCuBLAS(),
               bfloat16_ = context_.allowBF16ReductionCuBLAS();
};

// On CPU, no flag has to change: float64 stands in where float32 products may round their operands.
inline at::ScalarType full_precision_on_cpu() {
  const auto precision =
      at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL);
  return precision == at::Float32Precision::NONE || precision == at::Float32Precision::IEEE ? at::kFloat
                                                                                            : at::kDouble;
}

}  // namespace quantops::binding
