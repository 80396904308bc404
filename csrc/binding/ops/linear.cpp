// x @ W.T + bias, for weights that stay quantized.
#include "binding/checks.h"
#include "binding/derivatives.h"
#include "binding/gemm_operands.h"
#include "binding/slabs.h"

namespace quantops::binding {
namespace {

void linear(Call& call, const Tensor& x, const Tensor& q, const Tensor& scale, std::string_view format,
            std::optional<int64_t> group_size, const Tensor* global_scale, const Tensor* bias,
            int64_t tile_rows, Keyword<const Tensor*> zero_point) {
  check_floats(call, "x", x, 1);
  const FormatSpec& spec = checked_format(call, format);
  if (q.dim() != 2) call.fail("expected q to be a matrix, got shape ", q.sym_sizes());
  check_columns(call, x, q, spec);
  const Stored weights = checked_weights(
      call, q, scale, {format, group_size, std::nullopt, global_scale, zero_point.value}, tile_rows);
  if (bias != nullptr) {
    check_dtype(call, "bias", bias->scalar_type(), {x.scalar_type(), at::kFloat});
    check_shape(call, "bias", *bias, {q.sym_size(0)});
  }
  const Tensor& output = call.result(with_last(x.sym_sizes(), q.sym_size(0)), x.scalar_type());
  if (!call.start()) return;
  if (x.numel() == 0) {
    bias ? output.copy_(*bias) : output.zero_();
    return;
  }

  const Tensor target =
      output.dim() == 2 && output.stride(1) == 1 ? output : dense(call, output, Access::kWrite);
  const Gemm gemm = {.dtype = to_dtype(x.scalar_type()),
                     .m = x.numel() / x.size(-1),
                     .n = q.size(0),
                     .k = x.size(-1),
                     .x = as_tokens(call, x),
                     .weights = weights.rows(call),
                     .epilogue = {.bias = bias ? as_one_row(call, *bias) : Broadcast{},
                                  .output = DenseRows(as_rows(call, target, Access::kWrite))}};
  if (!call.try_run(gemm)) multiply_in_slabs(call, gemm, x, bias, target);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  define(library,
         {"linear",
          {"Tensor x, Tensor q, Tensor scale, str format, int? group_size=None, Tensor? global_scale=None, "
           "Tensor? bias=None, int tile_rows=1",
           "Tensor? zero_point=None"},
          {"output"},
          boxed(linear),
          linear_derivative});
}

}  // namespace quantops::binding
