// The first part of a quantizing sink: from a group's range to its scale.
#pragma once

#include "cuda/primitives/division.cuh"

namespace quantops::cuda {

// Under any of the format's options, which are read at run time.
template <class Format>
struct MeasuredScale {
  static constexpr bool kHasFastPath = false;
  ScaleOptions options;

  explicit MeasuredScale(const ScaleOptions& given) : options(given) {}

  __device__ __forceinline__ Scale choose(Range range, float global_scale) const {
    return Format::scale(range, options, global_scale);
  }
};

// Under its default options, with a moderate `eps`. One test then shows that every division of a group, the
// scale's own included, can take the fast path.
template <class Format>
struct DefaultScale : MeasuredScale<Format> {
  static constexpr bool kHasFastPath = true;
  using MeasuredScale<Format>::MeasuredScale;

  __device__ __forceinline__ Scale choose(Range range, float global_scale) const {
    return Format::scale(range, defaults(), global_scale);
  }

  static __device__ __forceinline__ bool takes_fast_path(Range range, float global_scale) {
    return (range.above <= to_bits(0x1p60f)) & is_moderate(global_scale);
  }

  __device__ __forceinline__ Scale choose_fast(Range range, float global_scale) const {
    return Format::Rule::template scale<typename Format::Element, Divisor>(range, defaults(), global_scale);
  }

 private:
  __device__ __forceinline__ ScaleOptions defaults() const {
    return {.qmax = Format::Element::kLargest, .eps = this->options.eps};
  }
};

// INT4's exact rule, for values whose dtype is known when compiling.
template <class T>
struct Int4Scale : MeasuredScale<Int4Format> {
  using MeasuredScale::MeasuredScale;

  __device__ __forceinline__ Scale choose(Range range, float) const {
    return Int4Rule::shrunk(range, 1.0f, T::kId);
  }
};

}  // namespace quantops::cuda
