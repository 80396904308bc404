// A format pairs an element with a scale rule. Kernels use its type, and the binding and Python its spec.
#pragma once

#include <array>
#include <span>

#include "quantops/scale_rules.h"

namespace quantops {

// In the order of AllFormats.
enum class Format : uint8_t {
  kFp8,
  kInt8,
  kMxfp8,
  kMxfp4,
  kNvfp4,
  kFp8E5M2,
  kAsymmetricInt8,
  kAsymmetricUInt8,
  kNvfp4GlobalScale,
  kInt4,
};

template <Format Id, class ElementType, class RuleType>
struct FormatOf {
  using Element = ElementType;
  using Rule = RuleType;
  static constexpr Format kId = Id;
  static constexpr bool kHasCodes = true;
  // Whether callers may choose the group size, so that one group can be a whole row.
  static constexpr bool kHasAnyGroupSize = true;
  // Whether only `quantize_groups` makes it, and only in the `row` layout.
  static constexpr bool kIsForWeights = false;
  static constexpr int kGroupSize = 0;  // the default, for formats that operators take by name

  static QUANTOPS_INLINE Scale scale(Range range, const ScaleOptions& options, float global) {
    return Rule::template scale<Element>(range, options, global);
  }
};

struct Fp8Format : FormatOf<Format::kFp8, E4M3, SymmetricRule> {
  static constexpr const char* kName = "fp8";
  static constexpr int kGroupSize = 128;
};

struct Int8Format : FormatOf<Format::kInt8, Int8, SymmetricRule> {
  static constexpr const char* kName = "int8";
  static constexpr int kGroupSize = 128;
};

struct Mxfp8Format : FormatOf<Format::kMxfp8, E4M3, MxRule> {
  static constexpr const char* kName = "mxfp8";
  static constexpr int kGroupSize = 32;
  static constexpr bool kHasAnyGroupSize = false;
};

struct Mxfp4Format : FormatOf<Format::kMxfp4, E2M1, Mxfp4Rule> {
  static constexpr const char* kName = "mxfp4";
  static constexpr int kGroupSize = 32;
  static constexpr bool kHasAnyGroupSize = false;
};

struct Nvfp4Format : FormatOf<Format::kNvfp4, E2M1, Nvfp4Rule> {
  static constexpr const char* kName = "nvfp4";
  static constexpr int kGroupSize = 16;
  static constexpr bool kHasAnyGroupSize = false;
};

struct Fp8E5M2Format : FormatOf<Format::kFp8E5M2, E5M2, SymmetricRule> {
  static constexpr const char* kName = "fp8 (E5M2)";
};

struct AsymmetricInt8Format : FormatOf<Format::kAsymmetricInt8, Int8, AsymmetricRule> {
  static constexpr const char* kName = "asymmetric int8";
};

struct AsymmetricUInt8Format : FormatOf<Format::kAsymmetricUInt8, UInt8, AsymmetricRule> {
  static constexpr const char* kName = "asymmetric uint8";
};

struct Nvfp4GlobalScaleFormat : FormatOf<Format::kNvfp4GlobalScale, E2M1, Nvfp4GlobalRule> {
  static constexpr const char* kName = "nvfp4 global scale";
  static constexpr bool kHasCodes = false;
};

struct Int4Format : FormatOf<Format::kInt4, UInt4, Int4Rule> {
  static constexpr const char* kName = "int4";
  static constexpr int kGroupSize = 128;
  static constexpr bool kIsForWeights = true;
};

using AllFormats = List<Fp8Format, Int8Format, Mxfp8Format, Mxfp4Format, Nvfp4Format, Fp8E5M2Format,
                        AsymmetricInt8Format, AsymmetricUInt8Format, Nvfp4GlobalScaleFormat, Int4Format>;

struct FormatSpec {
  Format id;
  const char* name;
  DType element;
  int group_size;
  DType scale_dtype;
  std::span<const NamedRule> rules;  // the default first
  float qmax, qmin;
  ScaleOptions (*options)(Rounding, DType scale_dtype, float eps, float qmax, float qmin);
  bool has_codes, has_any_group_size, has_global_scale, has_zero_point, has_value_typed_scales,
      is_for_weights;

  // Whether operators take it as their `format`.
  constexpr bool is_named() const { return group_size != 0; }
  constexpr int codes_per_byte() const { return 8 / bits_of(element); }
  constexpr bool has_byte_scales() const { return bytes_of(scale_dtype) == 1; }
};

template <class... Formats>
constexpr std::array<FormatSpec, sizeof...(Formats)> specs_of(List<Formats...>) {
  return {FormatSpec{Formats::kId, Formats::kName, Formats::Element::kId, Formats::kGroupSize,
                     Formats::Rule::kScaleType, Formats::Rule::kNames, Formats::Element::kLargest,
                     Formats::Element::kLowest, scale_options<typename Formats::Element>, Formats::kHasCodes,
                     Formats::kHasAnyGroupSize, Formats::Rule::kHasGlobalScale, Formats::Rule::kHasZeroPoint,
                     Formats::Rule::kHasValueTypedScale, Formats::kIsForWeights}...};
}

inline constexpr auto kFormats = specs_of(AllFormats{});

constexpr const FormatSpec& spec_of(Format format) { return kFormats[static_cast<int>(format)]; }

static_assert(
    [] {
      for (const FormatSpec& spec : kFormats) {
        if (spec_of(spec.id).id != spec.id) return false;
      }
      return true;
    }(),
    "Format and AllFormats must have the same order");

}  // namespace quantops
