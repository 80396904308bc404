#include "torch/sinks.h"

#include "torch/checks.h"

namespace quantops::binding {
namespace {

// In the order of Rounding.
constexpr std::string_view kRuleNames[] = {"exact", "ceil", "floor", "even"};

ScalarType code_dtype_of(DType element) {
  if (element == DType::kE4M3) return at::kFloat8_e4m3fn;
  if (element == DType::kE5M2) return at::kFloat8_e5m2;
  return element == DType::kInt8 ? at::kChar : at::kByte;
}

GroupSink::Plan plan_of(const Call& call, c10::SymIntArrayRef shape, const FormatArguments& arguments) {
  const FormatTraits format = FormatTraits::named(call, arguments.format);
  const int64_t group_size = format.checked_group_size(call, arguments.group_size);
  const Layout layout = ScaleLayout::parse(call, arguments.layout);
  const Rounding rounding = checked_rounding(call, format, arguments.scale_rule);
  if (layout == Layout::kPackedTma && rounding == Rounding::kExact) {
    call.fail("expected a power-of-two scale_rule for layout 'packed_tma', got ",
              format.has_global_scale ? "'nvfp4'" : "'exact'");
  }
  if (layout == Layout::kSwizzled && format.scale_dtype == at::kFloat) {
    call.fail("expected a format with one-byte scales for layout 'swizzled', got '", format.name, "'");
  }
  check_global_scale(call, format, arguments.global_scale, shape);
  if (format.is_fp4()) check_width_multiple(call, "x, as it is quantized to FP4,", shape.back(), 2);
  const ScalarType stored = layout == Layout::kPackedTma ? at::kByte : format.scale_dtype;
  return {format, group_size,
          layout, format.options(rounding, stored, kDefaultEps),
          stored, arguments.global_scale};
}

}  // namespace

FormatArguments FormatArguments::unbox(const c10::IValue* values) {
  return {values[0].toStringView(), values[1].toOptional<int64_t>(), values[2].toStringView(),
          binding::unbox<std::optional<std::string_view>>(values[3]),
          binding::unbox<const Tensor*>(values[4])};
}

FormatTraits FormatTraits::of(Format format) {
  FormatTraits traits{};
  select(AllFormats{}, format, [&]<class Format>(Format) {
    using Element = typename Format::Element;
    using Rule = typename Format::Rule;
    traits.id = format;
    traits.element = Element::kId;
    traits.code_dtype = code_dtype_of(Element::kId);
    traits.scale_dtype = Rule::kIsAlwaysPowerOfTwo ? at::kByte
                         : Rule::kHasGlobalScale   ? at::kFloat8_e4m3fn
                                                   : at::kFloat;
    traits.has_any_group_size = Format::kHasAnyGroupSize;
    traits.has_global_scale = Rule::kHasGlobalScale;
    traits.make_options = scale_options<Element>;
    traits.qmax = Element::kLargest;
    traits.qmin = Element::kLowest;
    if constexpr (requires { Format::kName; }) {
      traits.name = Format::kName;
      traits.default_group_size = Format::kGroupSize;
    }
  });
  return traits;
}

FormatTraits FormatTraits::named(const Call& call, std::string_view name) {
  return of(checked_name(call, "format", name, NamedFormats{}));
}

int64_t FormatTraits::checked_group_size(const Call& call, std::optional<int64_t> group_size) const {
  if (!group_size || *group_size == default_group_size) return default_group_size;
  if (!has_any_group_size) {
    call.fail("expected group_size to be ", default_group_size, " for format '", name, "', got ",
              *group_size);
  }
  if (*group_size == -1) return kWholeRow;
  if (*group_size < 1)
    call.fail("expected group_size to be positive, or -1 for the whole row, got ", *group_size);
  return checked_size(call, "group_size", *group_size);
}

ScaleOptions FormatTraits::options(Rounding rounding, ScalarType stored, float eps) const {
  return make_options(rounding, to_dtype(stored), eps, qmax, qmin);
}

Rounding checked_rounding(const Call& call, const FormatTraits& format,
                          std::optional<std::string_view> rule) {
  const auto fail = [&](const std::vector<std::string>& known) {
    call.fail("expected scale_rule to be ", one_of(known), " for format '", format.name, "', got '", *rule,
              "'");
  };
  if (format.has_global_scale) {
    if (rule && *rule != "nvfp4") fail({"nvfp4"});
    return Rounding::kExact;
  }
  // The first of a format's rules is its default.
  const bool has_float_scales = format.scale_dtype == at::kFloat;
  const auto* first = kRuleNames + (has_float_scales ? 0 : 1);
  const auto* last = kRuleNames + (has_float_scales ? 2 : 4);
  const auto* found = rule ? std::find(first, last, *rule) : first;
  if (found == last) fail({first, last});
  return static_cast<Rounding>(found - kRuleNames);
}

void check_global_scale(const Call& call, std::string_view name, const Tensor& global_scale,
                        c10::SymIntArrayRef shape) {
  check_dtype(call, name, global_scale.scalar_type(), {at::kFloat});
  const SymInt count = global_scale.sym_numel();
  if (count.maybe_as_int() == 1 || holds(count.sym_eq(rows_of(shape)) | count.sym_eq(1))) return;
  call.fail("expected ", name, " to have 1 element or one for each of ", rows_of(shape), " rows, got ",
            count);
}

void check_global_scale(const Call& call, const FormatTraits& format, const Tensor* global_scale,
                        c10::SymIntArrayRef shape) {
  if (global_scale == nullptr) return;
  if (!format.has_global_scale)
    call.fail("expected no global_scale for format '", format.name, "', got a tensor");
  check_global_scale(call, "global_scale", *global_scale, shape);
}

Shape grouped(c10::SymIntArrayRef shape, int64_t group_size) {
  return with_last(shape, group_size == kWholeRow ? SymInt(1) : ceil_div(shape.back(), group_size));
}

StoreSink::StoreSink(Call& call, c10::SymIntArrayRef shape, ScalarType dtype, InPlace in_place)
    : call_(call), output_(call.result(shape, dtype, in_place)) {}

void StoreSink::run(Source source) const {
  const Rows output = as_rows(call_, output_, Access::kWrite);
  if (source.producer == Producer::kActivation || source.producer == Producer::kGatedResidual ||
      source.producer == Producer::kDequantizeStatic) {
    join_rows(source, output, source.cols * output_.element_size());
  }
  call_.backend().store(source, output, call_);
}

GroupSink::GroupSink(Call& call, c10::SymIntArrayRef shape, const Plan& plan)
    : call_(call),
      plan_(plan),
      layout_(call, plan.layout, grouped(shape, plan.group_size)),
      codes_(call.result(with_last(shape, ceil_div(shape.back(), plan.format.is_fp4() ? 2 : 1)),
                         plan.format.code_dtype)),
      scales_(layout_.declare_result(call, plan.scale_dtype)) {}

GroupSink::GroupSink(Call& call, c10::SymIntArrayRef shape, const FormatArguments& arguments)
    : GroupSink(call, shape, plan_of(call, shape, arguments)) {}

void GroupSink::run(const Source& source) const {
  Quantization job;
  job.format = plan_.format.id;
  job.options = plan_.options;
  job.tiling.tile_cols = plan_.group_size;
  job.codes = as_rows(call_, codes_, Access::kWrite);
  job.scales = layout_.view(call_, scales_, Access::kWrite);
  job.padding = layout_.padding(call_, scales_, job.scales);
  job.global_scale = as_global_scale(call_, plan_.global_scale);
  call_.backend().quantize(source, job, call_);
}

}  // namespace quantops::binding
