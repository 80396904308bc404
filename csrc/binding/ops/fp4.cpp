// TensorRT-LLM's FP4 operators.
#include "binding/checks.h"
#include "binding/row_mask.h"
#include "binding/sinks.h"
#include "binding/stored.h"

namespace quantops::binding {
namespace {

const FormatSpec& checked_fp4_format(const Call& call, int64_t group_size, bool is_mx) {
  const FormatSpec& format = spec_of(is_mx ? Format::kMxfp4 : Format::kNvfp4);
  if (group_size != format.group_size) {
    call.fail("expected sfVecSize to be 16 without sfUseUE8M0 or 32 with it, got ", group_size,
              is_mx ? " with" : " without");
  }
  return format;
}

// NVFP4 needs one, and MXFP4 ignores it.
const Tensor* checked_global_scale(const Call& call, const Tensor* global_scale, bool is_mx,
                                   c10::SymIntArrayRef shape, std::initializer_list<ScalarType> dtypes) {
  if (is_mx) return nullptr;
  if (global_scale == nullptr) call.fail("expected globalScale to be a tensor for NVFP4, got None");
  check_global_scale(call, "globalScale", *global_scale, shape, dtypes);
  return global_scale;
}

void fp4_quantize(Call& call, const Tensor& input, const Tensor* global_scale, int64_t group_size, bool is_mx,
                  bool is_swizzled) {
  check_dtype(call, "input", input.scalar_type(), {at::kBFloat16, at::kHalf, at::kFloat, at::kFloat8_e4m3fn});
  check_dims(call, "input", input, 2);
  const FormatSpec& format = checked_fp4_format(call, group_size, is_mx);
  check_width_multiple(call, "input", input.sym_size(-1), group_size);
  global_scale = checked_global_scale(call, global_scale, is_mx, input.sym_sizes(), {at::kFloat});

  const ScaleOptions options = options_of(format, is_mx ? Rounding::kCeil : Rounding::kExact, at::kByte, 0);
  const Layout layout = is_swizzled ? Layout::kSwizzled : Layout::kFlatRow;
  const GroupSink sink(call, input.sym_sizes(),
                       {format, group_size, layout, options, at::kByte, global_scale});
  if (!call.start()) return;
  Job job = job_over(input);
  const Rows x = as_rows(call, input, Access::kRead);
  if (input.scalar_type() == at::kFloat8_e4m3fn)
    job.producer = producers::LoadE4M3{x, as_global_scale(call, global_scale, input.sizes())};
  else
    job.producer = producers::Load{x};
  sink.run(job);
}

void fp4_dequantize(Call& call, const Tensor& q, const Tensor& scale, const Tensor* global_scale,
                    int64_t group_size, bool is_mx, bool is_swizzled, ScalarType out_dtype) {
  const FormatSpec& format = checked_fp4_format(call, group_size, is_mx);
  check_dims(call, "q", q, 1);
  global_scale = checked_global_scale(call, global_scale, is_mx, q.sym_sizes(), kFloatTypes);
  Stored(call, q, scale, {format.name, std::nullopt, is_swizzled ? "swizzled" : "row", global_scale})
      .decode(call, out_dtype);
}

void calculate_nvfp4_global_scale(Call& call, const Tensor& input, const Tensor* tokens_per_batch) {
  check_floats(call, "input", input, 0);
  if (input.dim() != 2 && input.dim() != 3) {
    call.fail("expected input to be [tokens, width] or [batch, tokens, width], got shape ",
              input.sym_sizes());
  }
  if (tokens_per_batch != nullptr) {
    check_integers(call, "tokensPerBatch", *tokens_per_batch);
    check_shape(call, "tokensPerBatch", *tokens_per_batch,
                {input.dim() == 3 ? input.sym_size(0) : SymInt(1)});
  }
  const Tensor& output = call.result(with_last(input.sym_sizes(), 1), at::kFloat);
  if (!call.start()) return;
  Job job = load_of(call, input);
  job.mask = as_row_mask(call, tokens_per_batch, input);
  job.mask.fills = true;
  job.mask.skipped_scale = to_bits(kLargestFloat);
  sinks::Quantize& sink = quantize_to(job, spec_of(Format::kNvfp4GlobalScale), {});
  sink.tiling.tile_cols = kWholeRow;
  sink.scales = as_scales(call, output, Access::kWrite);
  call.run(job);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  const std::string format =
      "Tensor? globalScale, int sfVecSize, bool sfUseUE8M0=False, bool isSfSwizzledLayout=True";
  define(library, {"fp4_quantize", "Tensor input, " + format, {"q", "scale"}, boxed(fp4_quantize)});
  define(library,
         {"fp4_dequantize",
          "Tensor q, Tensor scale, " + format + ", ScalarType out_dtype=" + schema_default(at::kBFloat16),
          {"output"},
          boxed(fp4_dequantize)});
  define(library, {"calculate_nvfp4_global_scale",
                   "Tensor input, Tensor? tokensPerBatch=None",
                   {"output"},
                   boxed(calculate_nvfp4_global_scale)});
}

}  // namespace quantops::binding
