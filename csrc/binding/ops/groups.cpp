// Quantizers whose groups run along the last dimension.
#include <cmath>

#include "binding/checks.h"
#include "binding/sinks.h"

namespace quantops::binding {
namespace {

void quantize_groups(Call& call, const Tensor& x, FormatArguments format) {
  check_floats(call, "x", x, 1);
  const GroupSink sink(call, x.sym_sizes(), format);
  sink.run_on(x);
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
                   {c10::str("Tensor x, ", FormatArguments::kSchema), FormatArguments::kKeywords},
                   {"q", "scale"},
                   boxed(quantize_groups)});
  define(library, {"per_token_group_quant_8bit",
                   "Tensor input, Tensor(a!) output_q, Tensor(b!) output_s, int group_size, float eps, "
                   "float fp8_min, float fp8_max, bool scale_ue8m0=False",
                   {},
                   boxed(per_token_group_quant_8bit)});
}

}  // namespace quantops::binding
