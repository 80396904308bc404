#include "binding/sinks.h"

#include "binding/checks.h"

namespace quantops::binding {
namespace {

GroupSink::Settings checked_settings(const Call& call, c10::SymIntArrayRef shape,
                                     const FormatArguments& arguments) {
  const FormatSpec& format = checked_format(call, arguments.format);
  const int64_t group_size = checked_group_size(call, format, arguments.group_size);
  const Layout layout = ScaleLayout::parse(call, arguments.layout);
  const NamedRule& rule = checked_rule(call, format, arguments.scale_rule);
  if (layout == Layout::kPackedTma && rule.rounding == Rounding::kExact)
    call.fail("expected a power-of-two scale_rule for layout 'packed_tma', got '", rule.name, "'");
  if (layout == Layout::kSwizzled && !format.has_byte_scales())
    call.fail("expected a format with one-byte scales for layout 'swizzled', got '", format.name, "'");
  check_global_scale(call, format, arguments.global_scale, shape);
  if (format.is_fp4()) check_width_multiple(call, "x, as it is quantized to FP4,", shape.back(), 2);
  const ScalarType stored = layout == Layout::kPackedTma ? at::kByte : scale_dtype_of(format);
  return {format, group_size,
          layout, options_of(format, rule.rounding, stored, kDefaultEps),
          stored, arguments.global_scale};
}

}  // namespace

StoreSink::StoreSink(Call& call, c10::SymIntArrayRef shape, ScalarType dtype, InPlace in_place)
    : call_(call), output_(call.result(shape, dtype, in_place)) {}

void StoreSink::run(Job& job) const {
  job.sink = sinks::Store{as_rows(call_, output_, Access::kWrite)};
  call_.run(job);
}

GroupSink::GroupSink(Call& call, c10::SymIntArrayRef shape, const Settings& settings)
    : call_(call),
      settings_(settings),
      layout_(call, settings.layout, grouped(shape, settings.group_size)),
      codes_(call.result(with_last(shape, ceil_div(shape.back(), settings.format.is_fp4() ? 2 : 1)),
                         code_dtype_of(settings.format))),
      scales_(layout_.declare_result(call, settings.scale_dtype)) {}

GroupSink::GroupSink(Call& call, c10::SymIntArrayRef shape, const FormatArguments& arguments)
    : GroupSink(call, shape, checked_settings(call, shape, arguments)) {}

void GroupSink::run(Job& job) const {
  sinks::Quantize& sink = quantize_to(job, settings_.format, settings_.options);
  sink.tiling.tile_cols = settings_.group_size;
  sink.codes = as_rows(call_, codes_, Access::kWrite);
  sink.scales = layout_.view(call_, scales_, Access::kWrite);
  sink.padding = layout_.padding(call_, scales_, sink.scales);
  sink.global_scale = as_global_scale(call_, settings_.global_scale);
  call_.run(job);
}

void GroupSink::run_on(const Tensor& x) const {
  if (!call_.start()) return;
  Job job = load_of(call_, x);
  run(job);
}

}  // namespace quantops::binding
