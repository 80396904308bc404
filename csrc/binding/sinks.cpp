#include "binding/sinks.h"

#include "binding/checks.h"

namespace quantops::binding {
namespace {

void check_static_scale(const Call& call, const Tensor& scale, const FormatSpec& format,
                        const FormatArguments& arguments) {
  check_dtype(call, "static_scale", scale.scalar_type(), kFloatTypes);
  if (!holds(scale.sym_numel().sym_eq(1)))
    call.fail("expected static_scale to have 1 element, got shape ", scale.sym_sizes());
  if (format.has_byte_scales() || format.is_for_weights)
    call.fail("expected no static_scale for format '", format.name, "', got a tensor");
  const auto refuse = [&](const char* name, const auto& value) {
    call.fail("expected the default ", name, " with static_scale, got ", value);
  };
  if (arguments.group_size.value_or(format.group_size) != format.group_size)
    refuse("group_size", *arguments.group_size);
  if (arguments.layout != "row") refuse("layout", arguments.layout);
  if (arguments.scale_rule && *arguments.scale_rule != format.rules[0].name)
    refuse("scale_rule", *arguments.scale_rule);
}

// `unfused` is the input, if it is quantized as it is.
GroupSink::Settings checked_settings(const Call& call, c10::SymIntArrayRef shape,
                                     const FormatArguments& arguments, const Tensor* unfused) {
  const FormatSpec& format =
      unfused ? checked_format(call, arguments.format) : checked_activation_format(call, arguments.format);
  const int64_t group_size = checked_group_size(call, format, arguments.group_size);
  const Layout layout = ScaleLayout::parse(call, arguments.layout);
  check_layout(call, format, arguments.layout);
  const NamedRule& rule = checked_rule(call, format, arguments.scale_rule);
  if (arguments.static_scale != nullptr) check_static_scale(call, *arguments.static_scale, format, arguments);
  if (layout == Layout::kPackedTma && rule.rounding == Rounding::kExact)
    call.fail("expected a power-of-two scale_rule for layout 'packed_tma', got '", rule.name, "'");
  if (is_swizzled(layout) && !format.has_byte_scales())
    call.fail("expected a format with one-byte scales for layout '", name_of(layout), "', got '", format.name,
              "'");
  check_global_scale(call, format, arguments.global_scale, shape);
  if (format.codes_per_byte() == 2)
    check_width_multiple(call, "x, as it is quantized to four bits,", shape.back(), 2);
  const ScalarType stored = layout == Layout::kPackedTma    ? at::kByte
                            : format.has_value_typed_scales ? unfused->scalar_type()
                                                            : scale_dtype_of(format);
  ScaleOptions options = options_of(format, rule.rounding, stored, kDefaultEps);
  options.search = rule.search;
  const auto hadamard = arguments.hadamard == 0
                            ? transforms::Hadamard{}
                            : checked_hadamard(call, "hadamard", arguments.hadamard, shape.back());
  return {format,  group_size, layout, options, stored, arguments.global_scale, arguments.static_scale,
          hadamard};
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
      codes_(call.result(with_last(shape, ceil_div(shape.back(), settings.format.codes_per_byte())),
                         code_dtype_of(settings.format))),
      scales_(settings.static_scale ? call.result({}, at::kFloat)
                                    : layout_.declare_result(call, settings.scale_dtype)) {}

GroupSink::GroupSink(Call& call, c10::SymIntArrayRef shape, const FormatArguments& arguments)
    : GroupSink(call, shape, checked_settings(call, shape, arguments, nullptr)) {}

GroupSink::GroupSink(Call& call, const Tensor& x, const FormatArguments& arguments)
    : GroupSink(call, x.sym_sizes(), checked_settings(call, x.sym_sizes(), arguments, &x)) {}

void GroupSink::run_static(Job& job) const {
  const Tensor& scale = *settings_.static_scale;
  if (codes_.numel() == 0) {
    scales_.copy_(scale.reshape({}));
    return;
  }
  job.sink = sinks::QuantizeStatic{settings_.format.element,
                                   as_rows(call_, codes_, Access::kWrite),
                                   as_one_row(call_, scale),
                                   {},
                                   dense(call_, scales_, Access::kWrite).mutable_data_ptr<float>()};
  call_.run(job);
}

void GroupSink::run(Job& job, const Broadcast& importance) const {
  if (job.cols != 0) job.hadamard = settings_.hadamard;
  if (settings_.static_scale != nullptr) return run_static(job);
  sinks::Quantize& sink = quantize_to(job, settings_.format, settings_.options);
  sink.tiling.tile_cols = settings_.group_size;
  sink.codes = as_rows(call_, codes_, Access::kWrite);
  sink.scales = layout_.view(call_, scales_, Access::kWrite);
  sink.padding = layout_.padding(call_, scales_, sink.scales, job.mask);
  sink.global_scale = as_global_scale(call_, settings_.global_scale, codes_.sizes());
  // Weights that are the same along a row change no choice.
  if (importance.is_per_column) sink.importance = importance;
  call_.run(job);
}

void GroupSink::run_on(const Tensor& x) const {
  if (!call_.start()) return;
  Job job = load_of(call_, x);
  run(job);
}

}  // namespace quantops::binding
