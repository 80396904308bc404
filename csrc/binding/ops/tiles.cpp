// FP8 weights with one scale for each tile of the last two dimensions.
#include "binding/checks.h"
#include "binding/sinks.h"

namespace quantops::binding {
namespace {

class Tiles {
 public:
  Tiles(const Call& call, const Tensor& values, int64_t tile_rows, int64_t tile_cols)
      : values_(values),
        tile_rows_(checked_size(call, "tile_rows", tile_rows)),
        tile_cols_(checked_size(call, "tile_cols", tile_cols)) {}

  Shape scale_shape() const {
    Shape shape = grouped(values_.sym_sizes(), tile_cols_);
    shape[shape.size() - 2] = ceil_div(values_.sym_size(-2), tile_rows_);
    return shape;
  }

  Tiling tiling() const { return {values_.size(-2), std::min(tile_rows_, values_.size(-2)), tile_cols_}; }

 private:
  const Tensor& values_;
  int64_t tile_rows_, tile_cols_;
};

void quantize_tiles(Call& call, const Tensor& x, int64_t tile_rows, int64_t tile_cols,
                    std::string_view scale_rule) {
  check_floats(call, "x", x, 2);
  const Tiles tiles(call, x, tile_rows, tile_cols);
  const FormatSpec& format = spec_of(Format::kFp8);
  const Rounding rounding = checked_rule(call, format, scale_rule).rounding;
  const Tensor& q = call.result(x.sym_sizes(), code_dtype_of(format));
  const Tensor& scale = call.result(tiles.scale_shape(), at::kFloat);
  if (!call.start()) return;
  Job job = load_of(call, x);
  sinks::Quantize& sink = quantize_to(job, format, options_of(format, rounding, at::kFloat, kDefaultEps));
  sink.tiling = tiles.tiling();
  sink.codes = as_rows(call, q, Access::kWrite);
  sink.scales = as_scales(call, scale, Access::kWrite);
  call.run(job);
}

void dequantize_tiles(Call& call, const Tensor& q, const Tensor& scale, int64_t tile_rows, int64_t tile_cols,
                      ScalarType out_dtype) {
  check_dtype(call, "q", q.scalar_type(), {at::kFloat8_e4m3fn, at::kByte});
  check_dims(call, "q", q, 2);
  const Tiles tiles(call, q, tile_rows, tile_cols);
  check_dtype(call, "scale", scale.scalar_type(), {at::kFloat});
  check_shape(call, "scale", scale, tiles.scale_shape());
  check_dtype(call, "out_dtype", out_dtype, kFloatTypes);
  const StoreSink sink(call, q.sym_sizes(), out_dtype, InPlace::kNo);
  if (!call.start()) return;
  Job job = job_over(q);
  job.dtype = to_dtype(out_dtype);
  job.producer = producers::Decode{as_rows(call, q, Access::kRead),
                                   DType::kE4M3,
                                   as_scales(call, scale, Access::kRead),
                                   tiles.tiling(),
                                   {}};
  sink.run(job);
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
