// Quantizers whose groups run along the last dimension.
#include "binding/checks.h"
#include "binding/row_mask.h"
#include "binding/sinks.h"

namespace quantops::binding {
namespace {

void check_importance(const Call& call, const Tensor& importance, const Tensor& x,
                      const FormatArguments& format) {
  check_dtype(call, "importance", importance.scalar_type(), {at::kFloat});
  check_broadcasts(call, "importance", importance, x.sym_sizes());
  if (format.scale_rule != "search")
    call.fail("expected scale_rule 'search' with importance, got '", format.scale_rule.value_or("None"), "'");
  // A rotated value is a sum over columns, whose weights say nothing of it.
  if (format.hadamard != 0) call.fail("expected no hadamard with importance, got ", format.hadamard);
}

void quantize_groups(Call& call, const Tensor& x, FormatArguments format, Keyword<const Tensor*> row_counts,
                     Keyword<const Tensor*> importance) {
  check_floats(call, "x", x, 1);
  check_row_counts(call, row_counts.value, x);
  const GroupSink sink(call, x, format);
  if (importance.value != nullptr) check_importance(call, *importance.value, x, format);
  if (!call.start()) return;
  Job job = load_of(call, x);
  job.mask = as_row_mask(call, row_counts.value, x);
  sink.run(job, importance.value == nullptr ? Broadcast{} : as_broadcast(call, *importance.value, x.sizes()));
}

void gather_quantize(Call& call, const Tensor& x, const Tensor& row_indices, FormatArguments format) {
  check_floats(call, "x", x, 0);
  if (x.dim() != 2) call.fail("expected x to be [tokens, width], got shape ", x.sym_sizes());
  check_integers(call, "row_indices", row_indices);
  Shape shape = shape_of(row_indices);
  shape.push_back(x.sym_size(1));
  const GroupSink sink(call, shape, format);
  if (!call.start()) return;
  Job job = job_over(x);
  job.rows = row_indices.numel();
  job.mask = as_row_mask(call, {.token_ids = &row_indices, .tokens = x.size(0)});
  job.producer = producers::Gather{as_rows(call, x, Access::kRead), job.mask.token_ids};
  sink.run(job);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  define(library,
         {"quantize_groups",
          {c10::str("Tensor x, ", FormatArguments::kSchema),
           c10::str(FormatArguments::kKeywords, ", Tensor? row_counts=None, Tensor? importance=None")},
          {"q", "scale"},
          boxed(quantize_groups)});
  define(library,
         {"gather_quantize",
          {c10::str("Tensor x, Tensor row_indices, ", FormatArguments::kSchema), FormatArguments::kKeywords},
          {"q", "scale"},
          boxed(gather_quantize)});
}

}  // namespace quantops::binding
