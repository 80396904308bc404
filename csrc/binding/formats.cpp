#include "binding/formats.h"

#include "binding/checks.h"
#include "binding/operands.h"

namespace quantops::binding {
namespace {

const FormatSpec& format_named(const Call& call, std::string_view name, bool takes_weights) {
  const auto is_taken = [&](const FormatSpec& format) {
    return format.is_named() && (takes_weights || !format.is_for_weights);
  };
  for (const FormatSpec& format : kFormats) {
    if (is_taken(format) && name == format.name) return format;
  }
  std::vector<std::string> known;
  const char* reason = "";
  for (const FormatSpec& format : kFormats) {
    if (is_taken(format)) known.emplace_back(format.name);
    if (format.is_for_weights && name == format.name) reason = ", which is for weights. Use quantize_groups";
  }
  call.fail("expected format to be ", one_of(known), ", got '", name, "'", reason);
}

}  // namespace

FormatArguments FormatArguments::unbox(ArgumentReader& reader) {
  return {reader.next<std::string_view>(), reader.next<std::optional<int64_t>>(),
          reader.next<std::string_view>(), reader.next<std::optional<std::string_view>>(),
          reader.next<const Tensor*>(),    reader.keyword<const Tensor*>(),
          reader.keyword<int64_t>()};
}

ScalarType code_dtype_of(const FormatSpec& format) {
  if (format.element == DType::kE4M3) return at::kFloat8_e4m3fn;
  if (format.element == DType::kE5M2) return at::kFloat8_e5m2;
  return format.element == DType::kInt8 ? at::kChar : at::kByte;
}

ScalarType scale_dtype_of(const FormatSpec& format) {
  if (format.scale_dtype == DType::kE4M3) return at::kFloat8_e4m3fn;
  return format.scale_dtype == DType::kE8M0 ? at::kByte : at::kFloat;
}

const FormatSpec& symmetric_format(ScalarType code_dtype) {
  if (code_dtype == at::kChar) return spec_of(Format::kInt8);
  return spec_of(code_dtype == at::kFloat8_e5m2 ? Format::kFp8E5M2 : Format::kFp8);
}

ScaleOptions options_of(const FormatSpec& format, Rounding rounding, ScalarType scale_dtype, float eps) {
  return format.options(rounding, to_dtype(scale_dtype), eps, format.qmax, format.qmin);
}

const FormatSpec& checked_format(const Call& call, std::string_view name) {
  return format_named(call, name, true);
}

const FormatSpec& checked_activation_format(const Call& call, std::string_view name) {
  return format_named(call, name, false);
}

void check_layout(const Call& call, const FormatSpec& format, std::string_view layout) {
  if (format.is_for_weights && layout != "row")
    call.fail("expected layout 'row' for format '", format.name, "', got '", layout, "'");
}

int64_t checked_group_size(const Call& call, const FormatSpec& format, std::optional<int64_t> group_size) {
  if (!group_size || *group_size == format.group_size) return format.group_size;
  if (!format.has_any_group_size) {
    call.fail("expected group_size to be ", format.group_size, " for format '", format.name, "', got ",
              *group_size);
  }
  if (*group_size == -1) return kWholeRow;
  if (*group_size < 1)
    call.fail("expected group_size to be positive, or -1 for the whole row, got ", *group_size);
  if (format.codes_per_byte() == 2 && *group_size % 2 != 0)
    call.fail("expected an even group_size for format '", format.name, "', got ", *group_size);
  return checked_size(call, "group_size", *group_size);
}

const NamedRule& checked_rule(const Call& call, const FormatSpec& format,
                              std::optional<std::string_view> name) {
  for (const NamedRule& rule : format.rules) {
    if (!name || *name == rule.name) return rule;
  }
  std::vector<std::string> known;
  for (const NamedRule& rule : format.rules) known.emplace_back(rule.name);
  call.fail("expected scale_rule to be ", one_of(known), " for format '", format.name, "', got '", *name,
            "'");
}

transforms::Hadamard checked_hadamard(const Call& call, std::string_view name, int64_t size,
                                      const SymInt& width) {
  using transforms::Hadamard;
  if (size < Hadamard::kSmallest || size > Hadamard::kLargest ||
      !std::has_single_bit(static_cast<uint64_t>(size)))
    call.fail("expected ", name, " to be 16, 32, 64 or 128, got ", size);
  if (!holds((width % size).sym_eq(0)))
    call.fail("expected ", name, " to divide the width ", width, ", got ", size);
  return {static_cast<int>(size)};
}

void check_global_scale(const Call& call, std::string_view name, const Tensor& global_scale,
                        c10::SymIntArrayRef shape, std::initializer_list<ScalarType> dtypes) {
  check_dtype(call, name, global_scale.scalar_type(), dtypes);
  const SymInt count = global_scale.sym_numel();
  if (count.maybe_as_int() == 1) return;
  const Shape one_for_each_row = with_last(shape, 1);
  c10::SymBool fits = count.sym_eq(rows_of(shape)) | count.sym_eq(1);
  if (global_scale.dim() > 1) fits = fits | broadcasts(global_scale.sym_sizes(), one_for_each_row);
  if (holds(fits)) return;
  call.fail("expected ", name, " to have 1 element or one for each of ", rows_of(shape),
            " rows, or to broadcast to shape ", c10::SymIntArrayRef(one_for_each_row), ", got shape ",
            global_scale.sym_sizes());
}

void check_global_scale(const Call& call, const FormatSpec& format, const Tensor* global_scale,
                        c10::SymIntArrayRef shape, std::initializer_list<ScalarType> dtypes) {
  if (global_scale == nullptr) return;
  if (!format.has_global_scale)
    call.fail("expected no global_scale for format '", format.name, "', got a tensor");
  check_global_scale(call, "global_scale", *global_scale, shape, dtypes);
}

Shape grouped(c10::SymIntArrayRef shape, int64_t group_size) {
  return with_last(shape, group_size == kWholeRow ? SymInt(1) : ceil_div(shape.back(), group_size));
}

Shape tiled(c10::SymIntArrayRef shape, int64_t tile_rows, int64_t tile_cols) {
  Shape tiles = grouped(shape, tile_cols);
  tiles[tiles.size() - 2] = ceil_div(shape[shape.size() - 2], tile_rows);
  return tiles;
}

Tiling tiling_of(const Tensor& values, int64_t tile_rows, int64_t tile_cols) {
  return {values.size(-2), std::min(tile_rows, values.size(-2)), tile_cols};
}

}  // namespace quantops::binding
