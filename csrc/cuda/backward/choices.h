// Turns a plan's flags into types, which name a kernel's instances.
#pragma once

#include "quantops/type_list.h"

namespace quantops::cuda::backward {

struct Aligned {
  static constexpr bool kId = true;
};

struct Unaligned {
  static constexpr bool kId = false;
};

using Alignments = List<Aligned, Unaligned>;

template <auto Id>
struct Choice {
  static constexpr auto kId = Id;
};

template <auto... Ids>
using Choices = List<Choice<Ids>...>;

}  // namespace quantops::cuda::backward
