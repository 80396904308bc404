// A format pairs an element with a scale rule.
#pragma once

#include <type_traits>

#include "quantops/scale_rules.h"

namespace quantops {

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
};

template <Format Id, class ElementType, class RuleType>
struct Pairing {
  using Element = ElementType;
  using Rule = RuleType;
  static constexpr Format kId = Id;
  static constexpr bool kHasCodes = true;
  // Whether callers may choose the group size, so that one group can be a whole row.
  static constexpr bool kHasAnyGroupSize = true;
  static constexpr int kGroupSize = 0;  // the default, for formats that have a name

  static QUANTOPS_INLINE Scale scale(Range range, const ScaleOptions& options, float global) {
    return Rule::template scale<Element>(range, options, global);
  }
};

struct Fp8Format : Pairing<Format::kFp8, E4M3, SymmetricRule> {
  static constexpr const char* kName = "fp8";
  static constexpr int kGroupSize = 128;
};

struct Int8Format : Pairing<Format::kInt8, Int8, SymmetricRule> {
  static constexpr const char* kName = "int8";
  static constexpr int kGroupSize = 128;
};

struct Mxfp8Format : Pairing<Format::kMxfp8, E4M3, MxRule> {
  static constexpr const char* kName = "mxfp8";
  static constexpr int kGroupSize = 32;
  static constexpr bool kHasAnyGroupSize = false;
};

struct Mxfp4Format : Pairing<Format::kMxfp4, E2M1, MxRule> {
  static constexpr const char* kName = "mxfp4";
  static constexpr int kGroupSize = 32;
  static constexpr bool kHasAnyGroupSize = false;
};

struct Nvfp4Format : Pairing<Format::kNvfp4, E2M1, Nvfp4Rule> {
  static constexpr const char* kName = "nvfp4";
  static constexpr int kGroupSize = 16;
  static constexpr bool kHasAnyGroupSize = false;
};

using Fp8E5M2Format = Pairing<Format::kFp8E5M2, E5M2, SymmetricRule>;
using AsymmetricInt8Format = Pairing<Format::kAsymmetricInt8, Int8, AsymmetricRule>;
using AsymmetricUInt8Format = Pairing<Format::kAsymmetricUInt8, UInt8, AsymmetricRule>;

struct Nvfp4GlobalScaleFormat : Pairing<Format::kNvfp4GlobalScale, E2M1, Nvfp4GlobalRule> {
  static constexpr bool kHasCodes = false;
};

// The formats that operators take by name, and that every producer is fused with.
using NamedFormats = List<Fp8Format, Int8Format, Mxfp8Format, Mxfp4Format, Nvfp4Format>;

template <class... Named>
List<Named..., Fp8E5M2Format, AsymmetricInt8Format, AsymmetricUInt8Format, Nvfp4GlobalScaleFormat>
    with_unnamed_formats(List<Named...>);
using AllFormats = decltype(with_unnamed_formats(NamedFormats{}));

}  // namespace quantops
