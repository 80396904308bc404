// RMS and layer norms, with or without a residual, stored or quantized.
#include "binding/derivatives.h"
#include "binding/norm.h"
#include "binding/sinks.h"

namespace quantops::binding {
namespace {

struct Residual {
  const Tensor* residual = nullptr;
  const Tensor* gate = nullptr;
};

struct OutputGate {
  static constexpr const char* kKeywords = "Tensor? output_gate=None, str output_activation=\"silu\"";

  static OutputGate unbox(ArgumentReader& reader) {
    return {reader.keyword<const Tensor*>(), reader.keyword<std::string_view>()};
  }

  const Tensor* gate;
  std::string_view activation;
};

class NormCall {
 public:
  NormCall(Call& call, const Tensor& x, Residual added, const Norm& norm)
      : call_(call), x_(x), added_(added), norm_(norm) {
    if (added.residual == nullptr) return;
    check_dtype(call, "residual", added.residual->scalar_type(), {x.scalar_type(), at::kFloat});
    check_shape(call, "residual", *added.residual, x.sym_sizes());
    check_side_operand(call, "gate", added.gate, x);
  }

  NormCall& gated_by(const OutputGate& output) {
    output_activation_ = checked_name(call_, "output_activation", output.activation, OutputActivations{});
    output_gate_ = output.gate;
    if (output.gate != nullptr) {
      check_dtype(call_, "output_gate", output.gate->scalar_type(), {x_.scalar_type()});
      check_shape(call_, "output_gate", *output.gate, x_.sym_sizes());
    }
    return *this;
  }

  void store() const { run(StoreSink(call_, x_.sym_sizes(), x_.scalar_type(), InPlace::kYes)); }
  void quantize(const FormatArguments& format) const { run(GroupSink(call_, x_.sym_sizes(), format)); }

 private:
  template <class Sink>
  void run(const Sink& sink) const {
    const Tensor* residual = added_.residual;
    const Tensor* sum =
        residual ? &call_.result(x_.sym_sizes(), residual->scalar_type(), InPlace::kYes) : nullptr;
    if (!call_.start()) return;
    Job job = job_over(x_);
    producers::Norm& producer = norm_.produce(call_, job, x_, sum);
    if (sum != nullptr) {
      producer.residual = as_rows(call_, *residual, Access::kRead);
      producer.sum = as_rows(call_, *sum, Access::kWrite);
      producer.sum_dtype = to_dtype(sum->scalar_type());
      if (added_.gate != nullptr) producer.gate = as_broadcast(call_, *added_.gate, x_.sizes());
    }
    if (output_gate_ != nullptr) {
      producer.output_gate = as_rows(call_, *output_gate_, Access::kRead);
      producer.output_activation = output_activation_;
    }
    sink.run(job);
  }

  Call& call_;
  const Tensor& x_;
  Residual added_;
  const Norm& norm_;
  const Tensor* output_gate_ = nullptr;
  Activation output_activation_ = {};
};

void rms_norm(Call& call, const Tensor& x, const Tensor* weight, double eps, NormOptions options,
              OutputGate output) {
  NormCall(call, x, {}, Norm(call, "x", x, "weight", weight, eps, options, false)).gated_by(output).store();
}

void rms_norm_quantize(Call& call, const Tensor& x, const Tensor* weight, double eps, NormOptions options,
                       FormatArguments format, OutputGate output) {
  NormCall(call, x, {}, Norm(call, "x", x, "weight", weight, eps, options, false))
      .gated_by(output)
      .quantize(format);
}

void layer_norm(Call& call, const Tensor& x, const Tensor* weight, double eps, NormOptions options) {
  NormCall(call, x, {}, Norm(call, "x", x, "weight", weight, eps, options, true)).store();
}

void layer_norm_quantize(Call& call, const Tensor& x, const Tensor* weight, double eps, NormOptions options,
                         FormatArguments format) {
  NormCall(call, x, {}, Norm(call, "x", x, "weight", weight, eps, options, true)).quantize(format);
}

template <bool Centers>
struct Norms {
  static void adding(Call& call, const Tensor& x, const Tensor& residual, const Tensor* weight, double eps,
                     NormOptions options, Keyword<const Tensor*> gate) {
    NormCall(call, x, {&residual, gate.value}, Norm(call, "x", x, "weight", weight, eps, options, Centers))
        .store();
  }

  static void adding_quantized(Call& call, const Tensor& x, const Tensor& residual, const Tensor* weight,
                               double eps, NormOptions options, Keyword<const Tensor*> gate,
                               FormatArguments format) {
    NormCall(call, x, {&residual, gate.value}, Norm(call, "x", x, "weight", weight, eps, options, Centers))
        .quantize(format);
  }

  static void define_all(torch::Library& library, const std::string& name) {
    const std::string alone = "Tensor x, Tensor? weight, float eps";
    const std::string added = "Tensor x, Tensor residual, Tensor? weight, float eps";
    const std::string format = c10::str(", ", FormatArguments::kSchema);
    const std::string options = NormOptions::kKeywords, gated = options + ", Tensor? gate=None";
    const std::string scaled = c10::str(", ", FormatArguments::kKeywords);
    const Derivative derivative = Centers ? layer_norm_derivative : rms_norm_derivative;
    const std::string output_gate = Centers ? "" : c10::str(", ", OutputGate::kKeywords);
    define(library, {name,
                     {alone, options + output_gate},
                     {"output"},
                     Centers ? boxed(layer_norm) : boxed(rms_norm),
                     derivative});
    define(library, {name + "_quantize",
                     {alone + format, options + scaled + output_gate},
                     {"q", "scale"},
                     Centers ? boxed(layer_norm_quantize) : boxed(rms_norm_quantize)});
    define(library, {"add_" + name, {added, gated}, {"output", "sum"}, boxed(adding), derivative});
    define(library, {"add_" + name + "_quantize",
                     {added + format, gated + scaled},
                     {"q", "scale", "sum"},
                     boxed(adding_quantized)});
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  Norms<false>::define_all(library, "rms_norm");
  Norms<true>::define_all(library, "layer_norm");
}

}  // namespace quantops::binding
