// RMS norms, with or without a residual, stored or quantized.
#include "binding/checks.h"
#include "binding/derivatives.h"
#include "binding/overlap.h"
#include "binding/sinks.h"

namespace quantops::binding {
namespace {

class Norm {
 public:
  Norm(Call& call, const Tensor& x, const Tensor* residual, const Tensor& weight, double eps)
      : call_(call), x_(x), residual_(residual), weight_(weight) {
    check_floats(call, "x", x, 1);
    if (residual != nullptr) {
      check_dtype(call, "residual", residual->scalar_type(), {x.scalar_type()});
      check_shape(call, "residual", *residual, x.sym_sizes());
    }
    check_dtype(call, "weight", weight.scalar_type(), {x.scalar_type(), at::kFloat});
    check_shape(call, "weight", weight, {x.sym_size(-1)});
    eps_ = checked_non_negative(call, "eps", eps);
  }

  void store() const { run(StoreSink(call_, x_.sym_sizes(), x_.scalar_type(), InPlace::kYes)); }
  void quantize(const FormatArguments& format) const { run(GroupSink(call_, x_.sym_sizes(), format)); }

 private:
  template <class Sink>
  void run(const Sink& sink) const {
    const Tensor* sum = residual_ ? &call_.result(x_.sym_sizes(), x_.scalar_type(), InPlace::kYes) : nullptr;
    if (!call_.start()) return;
    // Kernels write `sum` before they read the weights, and a single row's `sum` may be exactly the weights.
    const bool overwrites_weight = sum != nullptr && may_overlap(*sum, weight_);
    const Tensor weight =
        overwrites_weight ? call_.keep(weight_.clone()) : dense(call_, weight_, Access::kRead);
    Job job = job_over(x_);
    job.producer = producers::Norm{.x = as_rows(call_, x_, Access::kRead),
                                   .residual = sum ? as_rows(call_, *residual_, Access::kRead) : Rows{},
                                   .sum = sum ? as_rows(call_, *sum, Access::kWrite) : Rows{},
                                   .weight = as_broadcast(call_, weight, x_.sizes()),
                                   .eps = eps_};
    sink.run(job);
  }

  Call& call_;
  const Tensor& x_;
  const Tensor* residual_;
  const Tensor& weight_;
  float eps_;
};

void rms_norm(Call& call, const Tensor& x, const Tensor& weight, double eps) {
  Norm(call, x, nullptr, weight, eps).store();
}

void rms_norm_quantize(Call& call, const Tensor& x, const Tensor& weight, double eps,
                       FormatArguments format) {
  Norm(call, x, nullptr, weight, eps).quantize(format);
}

void add_rms_norm(Call& call, const Tensor& x, const Tensor& residual, const Tensor& weight, double eps) {
  Norm(call, x, &residual, weight, eps).store();
}

void add_rms_norm_quantize(Call& call, const Tensor& x, const Tensor& residual, const Tensor& weight,
                           double eps, FormatArguments format) {
  Norm(call, x, &residual, weight, eps).quantize(format);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  const std::string plain = "Tensor x, Tensor weight, float eps";
  const std::string adding = "Tensor x, Tensor residual, Tensor weight, float eps";
  const std::string format = c10::str(", ", FormatArguments::kSchema);
  define(library, {"rms_norm", plain, {"output"}, boxed(rms_norm), rms_norm_derivative});
  define(library, {"rms_norm_quantize", plain + format, {"q", "scale"}, boxed(rms_norm_quantize)});
  define(library, {"add_rms_norm", adding, {"output", "sum"}, boxed(add_rms_norm), add_rms_norm_derivative});
  define(library,
         {"add_rms_norm_quantize", adding + format, {"q", "scale", "sum"}, boxed(add_rms_norm_quantize)});
}

}  // namespace quantops::binding
