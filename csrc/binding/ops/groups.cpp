// Quantizers whose groups run along the last dimension.
#include "binding/checks.h"
#include "binding/row_mask.h"
#include "binding/sinks.h"

namespace quantops::binding {
namespace {

void quantize_groups(Call& call, const Tensor& x, FormatArguments format, Keyword<const Tensor*> row_counts) {
  check_floats(call, "x", x, 1);
  check_row_counts(call, row_counts.value, x);
  const GroupSink sink(call, x, format);
  if (!call.start()) return;
  Job job = load_of(call, x);
  job.mask = as_row_mask(call, row_counts.value, x);
  sink.run(job);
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
  define(library, {"quantize_groups",
                   {c10::str("Tensor x, ", FormatArguments::kSchema),
                    c10::str(FormatArguments::kKeywords, ", Tensor? row_counts=None")},
                   {"q", "scale"},
                   boxed(quantize_groups)});
  define(library,
         {"gather_quantize",
          {c10::str("Tensor x, Tensor row_indices, ", FormatArguments::kSchema), FormatArguments::kKeywords},
          {"q", "scale"},
          boxed(gather_quantize)});
}

}  // namespace quantops::binding
