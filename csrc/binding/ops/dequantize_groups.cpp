// The inverse of every group quantizer.
#include "binding/stored.h"

namespace quantops::binding {
namespace {

void dequantize_groups(Call& call, const Tensor& q, const Tensor& scale, std::string_view format,
                       std::optional<int64_t> group_size, std::optional<std::string_view> layout,
                       const Tensor* global_scale, ScalarType out_dtype, Keyword<const Tensor*> zero_point) {
  Stored(call, q, scale, {format, group_size, layout, global_scale, zero_point.value})
      .decode(call, out_dtype);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  define(library, {"dequantize_groups",
                   {"Tensor q, Tensor scale, str format, int? group_size=None, str? layout=None, "
                    "Tensor? global_scale=None, ScalarType out_dtype=" +
                        schema_default(at::kBFloat16),
                    "Tensor? zero_point=None"},
                   {"output"},
                   boxed(dequantize_groups)});
}

}  // namespace quantops::binding
