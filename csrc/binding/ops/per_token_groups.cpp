// The group quantizers that have SGLang's arguments.
#include <cmath>

#include "binding/checks.h"
#include "binding/row_mask.h"
#include "binding/sinks.h"

namespace quantops::binding {
namespace {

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

// New UE8M0 scales are packed, but a buffer may hold them as float32.
ScalarType per_token_scale_dtype(const Call& call, bool scale_ue8m0) {
  const Tensor* buffer = call.buffer_of(1);
  if (buffer == nullptr) return scale_ue8m0 ? at::kInt : at::kFloat;
  if (scale_ue8m0)
    check_dtype(call, "output_s", buffer->scalar_type(), {at::kFloat, at::kInt});
  else
    check_dtype(call, "output_s, without scale_ue8m0,", buffer->scalar_type(), {at::kFloat});
  return buffer->scalar_type();
}

void per_token_group_quant(Call& call, const Tensor& input, int64_t group_size, bool scale_ue8m0,
                           bool fuse_silu_and_mul, const Tensor* masked_m, ScalarType out_dtype,
                           bool column_major_scales, SortedRows sorted, Keyword<std::string_view> mode) {
  check_floats(call, "input", input, column_major_scales ? 2 : 1);
  if (fuse_silu_and_mul) check_width_multiple(call, "input", input.sym_size(-1), 2);
  check_dtype(call, "out_dtype", out_dtype, {at::kFloat8_e4m3fn, at::kChar});
  if (mode.value != "legacy" && mode.value != "dense")
    call.fail("expected silu_and_mul_mode to be legacy or dense, got '", mode.value, "'");
  check_row_counts(call, masked_m, input, "masked_m", "input");
  if (sorted.token_ids == nullptr)
    sorted = {};
  else if (masked_m != nullptr)
    call.fail("expected masked_m or sorted_token_ids, got both");
  else
    sorted.check(call, input);

  const FormatSpec& format = symmetric_format(out_dtype);
  const ScalarType scale_dtype = per_token_scale_dtype(call, scale_ue8m0);
  const ScaleOptions options =
      options_of(format, scale_ue8m0 ? Rounding::kCeil : Rounding::kExact, scale_dtype, kDefaultEps);
  const Layout layout = scale_dtype == at::kInt
                            ? (column_major_scales ? Layout::kPackedTma : Layout::kPackedRow)
                            : (column_major_scales ? Layout::kColumnTma : Layout::kRow);
  const Shape shape =
      fuse_silu_and_mul ? with_last(input.sym_sizes(), input.sym_size(-1) / 2) : shape_of(input);
  const GroupSink sink(call, shape,
                       {format, checked_size(call, "group_size", group_size), layout, options, scale_dtype});
  if (!call.start()) return;

  Job job = job_over(input);
  const Rows rows = as_rows(call, input, Access::kRead);
  job.producer = producers::Load{rows};
  if (fuse_silu_and_mul) {
    job.cols /= 2;
    job.producer = producers::Gated{rows, job.cols * input.element_size(), Silu::kId, std::nullopt,
                                    mode.value == "legacy" && job.dtype != DType::kF32};
  }
  job.mask = as_row_mask(call, {.row_counts = masked_m,
                                .batch_rows = masked_m != nullptr ? input.size(1) : 0,
                                .token_ids = sorted.token_ids,
                                .tokens = sorted.tokens.expect_int(),
                                .used_rows = sorted.used_rows});
  sink.run(job);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  define(library, {"per_token_group_quant_8bit",
                   "Tensor input, Tensor(a!) output_q, Tensor(b!) output_s, int group_size, float eps, "
                   "float fp8_min, float fp8_max, bool scale_ue8m0=False",
                   {},
                   boxed(per_token_group_quant_8bit)});
  define(library, {"per_token_group_quant",
                   {c10::str("Tensor input, int group_size=128, bool scale_ue8m0=False, "
                             "bool fuse_silu_and_mul=False, Tensor? masked_m=None, ScalarType out_dtype=",
                             schema_default(at::kFloat8_e4m3fn), ", bool column_major_scales=False"),
                    c10::str(SortedRows::kKeywords, ", str silu_and_mul_mode=\"legacy\"")},
                   {"output_q", "output_s"},
                   boxed(per_token_group_quant)});
}

}  // namespace quantops::binding
