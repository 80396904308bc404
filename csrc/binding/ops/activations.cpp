// Activations, plain and gated, stored or quantized.
#include "binding/checks.h"
#include "binding/derivatives.h"
#include "binding/row_mask.h"
#include "binding/sinks.h"

namespace quantops::binding {
namespace {

void store_activation(Call& call, const Tensor& x, Activation activation) {
  const Tensor& output = call.result(x.sym_sizes(), x.scalar_type(), InPlace::kYes);
  if (!call.start()) return;
  const Elementwise operands(call, output);
  Job job = operands.job(x.scalar_type());
  job.producer = producers::Activate{operands.input(x), activation};
  job.sink = sinks::Store{operands.output()};
  call.run(job);
}

void relu2(Call& call, const Tensor& input) {
  check_floats(call, "input", input, 0);
  store_activation(call, input, Relu2::kId);
}

void act(Call& call, const Tensor& x, std::string_view name) {
  check_floats(call, "x", x, 0);
  store_activation(call, x, checked_name(call, "activation", name, Activations{}));
}

void act_quantize(Call& call, const Tensor& x, std::string_view name, FormatArguments format) {
  check_floats(call, "x", x, 1);
  const Activation activation = checked_name(call, "activation", name, Activations{});
  const GroupSink sink(call, x.sym_sizes(), format);
  if (!call.start()) return;
  Job job = job_over(x);
  job.producer = producers::Activate{as_rows(call, x, Access::kRead), activation};
  sink.run(job);
}

struct Gating {
  static constexpr const char* kSchema =
      "float? limit=None, Tensor? expert_ids=None, int expert_step=1, Tensor? row_counts=None";

  static constexpr const char* kKeywords = "Tensor? up=None";

  static Gating unbox(ArgumentReader& reader) {
    return {reader.next<std::optional<double>>(), reader.next<const Tensor*>(), reader.next<int64_t>(),
            reader.next<const Tensor*>(), reader.keyword<const Tensor*>()};
  }

  std::optional<double> limit;
  const Tensor* expert_ids;
  int64_t expert_step;
  const Tensor* row_counts = nullptr;
  const Tensor* up = nullptr;
};

class GatedActivation {
 public:
  GatedActivation(Call& call, std::string_view name, const Tensor& x, Activation activation,
                  const Gating& gating)
      : call_(call), x_(x), activation_(activation), gating_(gating) {
    check_floats(call, name, x, 1);
    if (gating.up == nullptr) {
      check_width_multiple(call, name, x.sym_size(-1), 2);
    } else {
      check_dtype(call, "up", gating.up->scalar_type(), {x.scalar_type()});
      check_shape(call, "up", *gating.up, x.sym_sizes());
    }
    if (gating.limit) limit_ = checked_non_negative(call, "limit", *gating.limit);
    gating_.expert_step = checked_size(call, "expert_step", gating.expert_step);
    if (gating.expert_ids != nullptr) {
      check_dtype(call, "expert_ids", gating.expert_ids->scalar_type(), {at::kInt, at::kLong});
      const SymInt rows = rows_of(x.sym_sizes()), ids = gating.expert_ids->sym_numel();
      const SymInt needed = ceil_div(rows, gating_.expert_step);
      // torch.export can prove the product but not the quotient, and only real sizes can overflow it.
      if (!holds(rows.is_symbolic() ? (ids * gating_.expert_step).sym_ge(rows) : ids.sym_ge(needed))) {
        call.fail("expected expert_ids to have ", needed, " or more elements, got ", ids);
      }
    }
    if (gating.row_counts != nullptr) {
      check_dtype(call, "row_counts", gating.row_counts->scalar_type(), {at::kInt, at::kLong});
      if (x.dim() != 3)
        call.fail("expected x to be [experts, rows, width] with row_counts, got shape ", x.sym_sizes());
      check_shape(call, "row_counts", *gating.row_counts, {x.sym_size(0)});
    }
  }

  Shape shape() const { return gating_.up ? shape_of(x_) : with_last(x_.sym_sizes(), x_.sym_size(-1) / 2); }

  void store() const { run(StoreSink(call_, shape(), x_.scalar_type(), InPlace::kNo)); }

  template <class Sink>
  void run(const Sink& sink) const {
    if (!call_.start()) return;
    Job job = job_over(x_);
    if (gating_.up == nullptr) {
      job.cols /= 2;
      job.producer = producers::Gated{as_rows(call_, x_, Access::kRead), job.cols * x_.element_size(),
                                      activation_, limit_};
    } else {
      job.producer = apart(*gating_.up);
    }
    job.mask = as_row_mask(call_, gating_.expert_ids, gating_.expert_step, gating_.row_counts,
                           gating_.row_counts != nullptr ? x_.size(1) : 0);
    sink.run(job);
  }

 private:
  // Kernels find `up` at one distance from the gates, so the two must be spaced alike.
  producers::Gated apart(const Tensor& up) const {
    const bool are_alike = x_.strides() == up.strides() && x_.is_neg() == up.is_neg();
    const auto rows_in = [&](const Tensor& tensor) {
      return as_rows(call_, are_alike ? tensor : dense(call_, tensor, Access::kRead), Access::kRead);
    };
    const Rows gates = rows_in(x_);
    const intptr_t distance =
        reinterpret_cast<intptr_t>(rows_in(up).data) - reinterpret_cast<intptr_t>(gates.data);
    return {gates, distance, activation_ == SwigluOai::kId ? SwigluOaiApart::kId : activation_, limit_};
  }

  Call& call_;
  const Tensor& x_;
  Activation activation_;
  Gating gating_;
  std::optional<float> limit_;
};

template <class Function>
void function_and_mul(Call& call, const Tensor& input, const Tensor* expert_ids, int64_t expert_step) {
  GatedActivation(call, "input", input, Function::kId, {std::nullopt, expert_ids, expert_step}).store();
}

void act_and_mul(Call& call, const Tensor& x, std::string_view name, Gating gating) {
  GatedActivation(call, "x", x, checked_name(call, "activation", name, GatedActivations{}), gating).store();
}

void act_and_mul_quantize(Call& call, const Tensor& x, std::string_view name, FormatArguments format,
                          Gating gating) {
  const GatedActivation gated(call, "x", x, checked_name(call, "activation", name, GatedActivations{}),
                              gating);
  gated.run(GroupSink(call, gated.shape(), format));
}

template <class Function>
Operator gated_operator(const char* name) {
  return {name,
          "Tensor input, Tensor? expert_ids=None, int expert_step=1",
          {"output"},
          boxed(function_and_mul<Function>),
          gated_derivative<Function>};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  define(library, gated_operator<Silu>("silu_and_mul"));
  define(library, gated_operator<Gelu>("gelu_and_mul"));
  define(library, gated_operator<GeluTanh>("gelu_tanh_and_mul"));
  define(library, {"relu2", "Tensor input", {"output"}, boxed(relu2), relu2_derivative});

  const std::string input = "Tensor x, str activation";
  const std::string format = c10::str(", ", FormatArguments::kSchema),
                    gating = c10::str(", ", Gating::kSchema);
  define(library, {"act", input, {"output"}, boxed(act), act_derivative});
  define(library,
         {"act_quantize", {input + format, FormatArguments::kKeywords}, {"q", "scale"}, boxed(act_quantize)});
  define(library, {"act_and_mul",
                   {input + gating, Gating::kKeywords},
                   {"output"},
                   boxed(act_and_mul),
                   act_and_mul_derivative});
  define(library, {"act_and_mul_quantize",
                   {input + format + gating, c10::str(FormatArguments::kKeywords, ", ", Gating::kKeywords)},
                   {"q", "scale"},
                   boxed(act_and_mul_quantize)});
}

}  // namespace quantops::binding
