// x @ W.T + bias, for weights that stay quantized.
#include "binding/checks.h"
#include "binding/derivatives.h"
#include "binding/slabs.h"
#include "binding/stored.h"

namespace quantops::binding {
namespace {

Stored checked_weights(const Call& call, const Tensor& x, const Tensor& q, const Tensor& scale,
                       const Stored::Groups& groups, int64_t tile_rows) {
  const FormatSpec& format = checked_format(call, groups.format);
  if (q.dim() != 2) call.fail("expected q to be a matrix, got shape ", q.sym_sizes());
  const SymInt columns = q.sym_size(1) * format.codes_per_byte();
  if (!holds(x.sym_size(-1).sym_eq(columns)))
    call.fail("expected q to hold the ", x.sym_size(-1), " columns of x, got ", columns, " in shape ",
              q.sym_sizes());
  if (checked_size(call, "tile_rows", tile_rows) == 1) return Stored(call, q, scale, groups);
  if (format.id != Format::kFp8)
    call.fail("expected tile_rows to be 1 for format '", format.name, "', got ", tile_rows);
  check_global_scale(call, format, groups.global_scale, q.sym_sizes());
  check_zero_point(call, format, groups.zero_point, scale);
  return Stored(call, q, scale, tile_rows, checked_group_size(call, format, groups.size));
}

// The kernels read x with one stride, and on CUDA in aligned chunks. It is small beside the weights.
DenseRows as_tokens(Call& call, const Tensor& x) {
  const Rows rows = as_rows(call, x, Access::kRead);
  const bool is_aligned = (reinterpret_cast<int64_t>(rows.data) | rows.stride) % 16 == 0;
  if (rows.is_dense() && (is_aligned || x.is_cpu() || x.size(-1) % 8 != 0)) return DenseRows(rows);
  if (call.is_logging) call.log("copy: x is made contiguous and aligned");
  return DenseRows(as_rows(call, call.keep(x.clone(at::MemoryFormat::Contiguous)), Access::kRead));
}

void linear(Call& call, const Tensor& x, const Tensor& q, const Tensor& scale, std::string_view format,
            std::optional<int64_t> group_size, const Tensor* global_scale, const Tensor* bias,
            int64_t tile_rows, Keyword<const Tensor*> zero_point) {
  check_floats(call, "x", x, 1);
  const Stored weights = checked_weights(
      call, x, q, scale, {format, group_size, std::nullopt, global_scale, zero_point.value}, tile_rows);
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
