// TensorRT-LLM's FP4 operators.
#include "torch/checks.h"
#include "torch/ops/dequantize_groups.h"
#include "torch/row_mask.h"
#include "torch/sinks.h"

namespace quantops::binding {
namespace {

FormatTraits checked_fp4_format(const Call& call, int64_t group_size, bool is_mx) {
  const FormatTraits format = FormatTraits::of(is_mx ? Format::kMxfp4 : Format::kNvfp4);
  if (group_size != format.default_group_size) {
    call.fail("expected sfVecSize to be 16 without sfUseUE8M0 or 32 with it, got ", group_size,
              is_mx ? " with" : " without");
  }
  return format;
}

// NVFP4 needs one, and MXFP4 ignores it.
const Tensor* checked_global_scale(const Call& call, const Tensor* global_scale, bool is_mx,
                                   c10::SymIntArrayRef shape) {
  if (is_mx) return nullptr;
  if (global_scale == nullptr) call.fail("expected globalScale to be a tensor for NVFP4, got None");
  check_global_scale(call, "globalScale", *global_scale, shape);
  return global_scale;
}

void fp4_quantize(Call& call, const Tensor& input, const Tensor* global_scale, int64_t group_size, bool is_mx,
                  bool is_swizzled) {
  check_dtype(call, "input", input.scalar_type(), {at::kBFloat16, at::kHalf, at::kFloat, at::kFloat8_e4m3fn});
  check_dims(call, "input", input, 2);
  const FormatTraits format = checked_fp4_format(call, group_size, is_mx);
  check_width_multiple(call, "input", input.sym_size(-1), group_size);
  global_scale = checked_global_scale(call, global_scale, is_mx, input.sym_sizes());

  const ScaleOptions options = format.options(is_mx ? Rounding::kCeil : Rounding::kExact, at::kByte, 0);
  const Layout layout = is_swizzled ? Layout::kSwizzled : Layout::kFlatRow;
  const GroupSink sink(call, input.sym_sizes(),
                       {format, group_size, layout, options, at::kByte, global_scale});
  if (!call.start()) return;
  Source source = source_of(call, input);
  if (source.dtype == DType::kE4M3) source.global_scale = as_global_scale(call, global_scale);
  sink.run(source);
}

void fp4_dequantize(Call& call, const Tensor& q, const Tensor& scale, const Tensor* global_scale,
                    int64_t group_size, bool is_mx, bool is_swizzled, ScalarType out_dtype) {
  const FormatTraits format = checked_fp4_format(call, group_size, is_mx);
  dequantize_groups(call, q, scale, format.name, std::nullopt, is_swizzled ? "swizzled" : "row",
                    checked_global_scale(call, global_scale, is_mx, q.sym_sizes()), out_dtype);
}

void calculate_nvfp4_global_scale(Call& call, const Tensor& input, const Tensor* tokens_per_batch) {
  check_floats(call, "input", input, 0);
  if (input.dim() != 2 && input.dim() != 3) {
    call.fail("expected input to be [tokens, width] or [batch, tokens, width], got shape ",
              input.sym_sizes());
  }
  if (tokens_per_batch != nullptr) {
    check_dtype(call, "tokensPerBatch", tokens_per_batch->scalar_type(), {at::kInt, at::kLong});
    check_shape(call, "tokensPerBatch", *tokens_per_batch,
                {input.dim() == 3 ? input.sym_size(0) : SymInt(1)});
  }
  const Tensor& output = call.result(with_last(input.sym_sizes(), 1), at::kFloat);
  if (!call.start()) return;
  Source source = source_of(call, input);
  source.mask = as_row_mask(call, nullptr, 1, tokens_per_batch, input.size(-2));
  source.mask.fills = true;
  source.mask.skipped_scale = to_bits(kLargestFloat);
  Quantization job;
  job.format = Format::kNvfp4GlobalScale;
  job.tiling.tile_cols = kWholeRow;
  job.scales = as_scales(call, output, Access::kWrite);
  call.backend().quantize(source, job, call);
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
