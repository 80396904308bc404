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

void act_quantize(Call& call, const Tensor& x, std::string_view name, FormatArguments format,
                  Keyword<const Tensor*> row_counts) {
  check_floats(call, "x", x, 1);
  const Activation activation = checked_name(call, "activation", name, Activations{});
  check_row_counts(call, row_counts.value, x);
  const GroupSink sink(call, x.sym_sizes(), format);
  if (!call.start()) return;
  Job job = job_over(x);
  job.producer = producers::Activate{as_rows(call, x, Access::kRead), activation};
  job.mask = as_row_mask(call, row_counts.value, x);
  sink.run(job);
}

struct Gating {
  static constexpr const char* kSchema =
      "float? limit=None, Tensor? expert_ids=None, int expert_step=1, Tensor? row_counts=None";

  static constexpr const char* kKeywords = "Tensor? up=None, bool round_activation=False";

  static Gating unbox(ArgumentReader& reader) {
    return {reader.next<std::optional<double>>(), reader.next<const Tensor*>(),    reader.next<int64_t>(),
            reader.next<const Tensor*>(),         reader.keyword<const Tensor*>(), reader.keyword<bool>()};
  }

  std::optional<double> limit;
  const Tensor* expert_ids;
  int64_t expert_step;
  const Tensor* row_counts = nullptr;
  const Tensor* up = nullptr;
  bool round_activation = false;
  SortedRows sorted = {};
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
    if (gating.round_activation) {
      select(GatedActivations{}, activation, [&]<class Function>(Function) {
        if (!IsPlainProduct<Function>)
          call.fail("expected an activation that act takes with round_activation, got '", Function::kName,
                    "'");
      });
      if (limit_) limit_ = rounded_to(x.scalar_type(), *limit_);  // as torch's clamp does
    }
    gating_.expert_step = checked_size(call, "expert_step", gating.expert_step);
    if (gating.expert_ids != nullptr)
      check_ids(call, "expert_ids", *gating.expert_ids, x, gating_.expert_step);
    check_row_counts(call, gating.row_counts, x);
    if (gating.sorted.token_ids != nullptr) gating.sorted.check(call, x);
  }

  Shape shape() const { return gating_.up ? shape_of(x_) : with_last(x_.sym_sizes(), x_.sym_size(-1) / 2); }

  void store() const { run(StoreSink(call_, shape(), x_.scalar_type(), InPlace::kYes)); }

  template <class Sink>
  void run(const Sink& sink) const {
    if (!call_.start()) return;
    Job job = job_over(x_);
    if (gating_.up == nullptr) job.cols /= 2;
    producers::Gated gated = gating_.up != nullptr
                                 ? apart(*gating_.up)
                                 : producers::Gated{as_rows(call_, x_, Access::kRead),
                                                    job.cols * x_.element_size(), activation_, limit_};
    gated.rounds_activation = gating_.round_activation && job.dtype != DType::kF32;
    job.producer = gated;
    job.mask = as_row_mask(call_, {gating_.expert_ids, gating_.expert_step, gating_.row_counts,
                                   gating_.row_counts != nullptr ? x_.size(1) : 0, gating_.sorted.token_ids,
                                   gating_.sorted.tokens.expect_int(), gating_.sorted.used_rows});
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
void function_and_mul(Call& call, const Tensor& input, const Tensor* expert_ids, int64_t expert_step,
                      SortedRows sorted) {
  Gating gating = {std::nullopt, expert_ids, expert_step};
  if (expert_ids != nullptr && sorted.token_ids != nullptr) gating.sorted = std::move(sorted);
  GatedActivation(call, "input", input, Function::kId, gating).store();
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
          {"Tensor input, Tensor? expert_ids=None, int expert_step=1", SortedRows::kKeywords},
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
  define(library, {"act_quantize",
                   {input + format, c10::str(FormatArguments::kKeywords, ", Tensor? row_counts=None")},
                   {"q", "scale"},
                   boxed(act_quantize)});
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
