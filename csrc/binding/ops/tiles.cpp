// FP8 weights with one scale for each tile of the last two dimensions.
#include "binding/checks.h"
#include "binding/sinks.h"
#include "binding/stored.h"

namespace quantops::binding {
namespace {

void quantize_tiles(Call& call, const Tensor& x, int64_t tile_rows, int64_t tile_cols,
                    std::string_view scale_rule) {
  check_floats(call, "x", x, 2);
  tile_rows = checked_size(call, "tile_rows", tile_rows);
  tile_cols = checked_size(call, "tile_cols", tile_cols);
  const FormatSpec& format = spec_of(Format::kFp8);
  const Rounding rounding = checked_rule(call, format, scale_rule).rounding;
  const Tensor& q = call.result(x.sym_sizes(), code_dtype_of(format));
  const Tensor& scale = call.result(tiled(x.sym_sizes(), tile_rows, tile_cols), at::kFloat);
  if (!call.start()) return;
  Job job = load_of(call, x);
  sinks::Quantize& sink = quantize_to(job, format, options_of(format, rounding, at::kFloat, kDefaultEps));
  sink.tiling = tiling_of(x, tile_rows, tile_cols);
  sink.codes = as_rows(call, q, Access::kWrite);
  sink.scales = as_scales(call, scale, Access::kWrite);
  call.run(job);
}

void dequantize_tiles(Call& call, const Tensor& q, const Tensor& scale, int64_t tile_rows, int64_t tile_cols,
                      ScalarType out_dtype) {
  Stored(call, q, scale, checked_size(call, "tile_rows", tile_rows),
         checked_size(call, "tile_cols", tile_cols))
      .decode(call, out_dtype);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  const std::string sizes = ", int tile_rows=128, int tile_cols=128, ";
  define(library, {"quantize_tiles",
                   "Tensor x" + sizes + "str scale_rule=\"exact\"",
                   {"q", "scale"},
                   boxed(quantize_tiles)});
  define(library, {"dequantize_tiles",
                   "Tensor q, Tensor scale" + sizes + "ScalarType out_dtype=" + schema_default(at::kBFloat16),
                   {"output"},
                   boxed(dequantize_tiles)});
}

}  // namespace quantops::binding
