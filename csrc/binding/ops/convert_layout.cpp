// Moves scales from one layout to another. It is done once, when weights load, so ATen's copies serve.
#include <ATen/ops/constant_pad_nd.h>

#include "binding/checks.h"
#include "binding/stored.h"

namespace quantops::binding {
namespace {

constexpr int kMantissaBits = 23;

Tensor bytes_to_floats(const Tensor& bytes) {
  const Tensor bits =
      bytes.to(at::kInt).bitwise_left_shift(kMantissaBits).clamp_min(int64_t{to_bits(0x1p-127f)});
  return bits.masked_fill(bytes.eq(int64_t{E8M0::kNan}), int64_t{kNanBits}).view(at::kFloat);
}

Tensor floats_to_bytes(const Tensor& floats) {
  const Tensor bits = floats.view(at::kInt), bytes = bits.bitwise_right_shift(kMantissaBits).to(at::kByte);
  return bytes.masked_fill(bytes_to_floats(bytes).view(at::kInt).ne(bits), int64_t{E8M0::kNan});
}

// From [..., groups] to the elements of the layout's tensor, in any shape.
Tensor lay_out(const Tensor& scales, Layout layout) {
  const int64_t groups = scales.size(-1), spare = -groups & 3;
  if (layout == Layout::kPackedTma)
    return at::constant_pad_nd(scales, {0, spare})
        .flatten()
        .clone(at::MemoryFormat::Contiguous)
        .view(at::kInt);
  if (!is_swizzled(layout)) return scales;
  const Tensor matrices = layout == Layout::kSwizzled ? scales.reshape({-1, groups}) : scales;
  const Tensor padded = at::constant_pad_nd(matrices, {0, spare, 0, -matrices.size(-2) & (kSwizzleRows - 1)});
  return padded.reshape({-1, 4, 32, (groups + spare) / 4, 4}).transpose(1, 3);
}

void convert_layout(Call& call, const Tensor& q, const Tensor& scale, std::string_view format_name,
                    std::string_view source, std::string_view target, std::optional<int64_t> group_size) {
  ScaleLayout::parse(call, source, "source");
  const FormatSpec& format = checked_format(call, format_name);
  if (format.is_for_weights)
    call.fail("expected a format with several layouts, got '", format.name, "', which has only 'row'");
  const Stored stored(call, q, scale, {format_name, group_size, source});
  const Layout layout = ScaleLayout::parse(call, target, "target");
  if (is_swizzled(layout) ? !format.has_byte_scales()
                          : layout == Layout::kPackedTma && format.has_global_scale)
    call.fail("expected a target that format '", format.name, "' has, got '", target, "'");
  const Shape shape = grouped(stored.shape(), stored.group_size());
  const Tensor& result = ScaleLayout(call, layout, shape).declare_result(call, scale_dtype_of(format));
  if (!call.start()) return;

  Tensor scales = stored.scales_by_row().expand_symint(shape);
  const bool wants_floats = result.scalar_type() == at::kFloat;
  if (wants_floats != (scales.scalar_type() == at::kFloat))
    scales = wants_floats ? bytes_to_floats(scales) : floats_to_bytes(scales);
  const Tensor output = result.element_size() == 1 ? result.view(at::kByte) : result;
  if (call.allocates())
    output.as_strided({static_cast<int64_t>(output.storage().nbytes()) / output.element_size()}, {1}).zero_();
  output.copy_(lay_out(scales, layout).reshape(output.sizes()));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  define(library, {"convert_layout",
                   "Tensor q, Tensor scale, str format, str source, str target, int? group_size=None",
                   {"output"},
                   boxed(convert_layout)});
}

}  // namespace quantops::binding
