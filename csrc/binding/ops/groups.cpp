// Quantizers whose groups run along the last dimension.
#include <cmath>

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

void per_token_group_quant_8bit(Call& call, const Tensor& input, const Tensor& output_q,
                                const Tensor& output_s, int64_t group_size, double eps, double fp8_min,
                                double fp8_max, bool scale_ue8m0) {
  check_floats(call, "input", input, 1);
  const ScalarType code_dtype = output_q.scalar_type(), scale_dtype = output_s.scalar_type();
  check_dtype(call, "output_q", code_dtype, {at::kFloat8_e4m3fn, at::kFloat8_e5m2, at::kChar});
  if (scale_ue8m0)
    check_dtype(call, "output_s", scale_dtype, {at::kFloat, at::kByte, at::kFloat8_e8m0fnu, at::kInt});
  else
    check_dtype(call, "output_s, without scale_ue8m0,", scale_dtype, {at::kFloat});

  FormatSpec format = symmetric_format(code_dtype);
  format.qmin = to_float32(fp8_min);
  format.qmax = to_float32(fp8_max);
  if (!(format.qmin <= 0)) call.fail("expected fp8_min to be zero or less, got ", fp8_min);
  if (!(format.qmax > 0 && std::isnormal(format.qmax))) {
    call.fail("expected fp8_max to be a positive, finite and normal float32, got ", fp8_max);
  }
  const ScaleOptions options = options_of(format, scale_ue8m0 ? Rounding::kCeil : Rounding::kExact,
                                          scale_dtype, checked_non_negative(call, "eps", eps));
  const Layout layout = scale_dtype == at::kInt ? Layout::kPackedRow : Layout::kRow;
  const GroupSink sink(call, input.sym_sizes(),
                       {format, checked_size(call, "group_size", group_size), layout, options, scale_dtype});
  sink.run_on(input);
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
  define(library, {"per_token_group_quant_8bit",
                   "Tensor input, Tensor(a!) output_q, Tensor(b!) output_s, int group_size, float eps, "
                   "float fp8_min, float fp8_max, bool scale_ue8m0=False",
                   {},
                   boxed(per_token_group_quant_8bit)});
}

}  // namespace quantops::binding
