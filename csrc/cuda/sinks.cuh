// Sinks take a thread's chunk of values and write it out.
#pragma once

#include "cuda/division.cuh"
#include "cuda/ranges.cuh"
#include "cuda/regularity.h"

namespace quantops::cuda {

// The group that a chunk belongs to, whose `lanes` threads are adjacent in a warp.
struct Group {
  int64_t index;
  int lanes;
  bool is_first_lane;
  bool is_last;
  char* scale = nullptr;  // set by the sink's `locate`
};

struct SinkDefaults {
  static constexpr bool kHasGroups = false;
  static constexpr bool kTakesMask = false;
  static constexpr bool kIsShortcut = false;
  static constexpr bool kHasByteScales = false;
  static constexpr int kGroupSize = 0;  // if it is known when compiling

  __device__ __forceinline__ float global_scale(int64_t) const { return 1.0f; }
};

template <class T>
struct Store : SinkDefaults {
  Rows output;

  bool is_aligned(int) const { return is_aligned_to(16, output); }
  __device__ __forceinline__ const char* locate(auto place, Group&) const {
    return output.at<T>(place.row, place.col);
  }

  template <int N>
  __device__ __forceinline__ void consume(const Chunk<T, N>& chunk, auto place, Group, float) const {
    chunk.store(output, place);
  }

  template <int N>
  __device__ __forceinline__ void skip(auto place, Group, const RowMask& mask) const {
    if (mask.fills) Chunk<T, N>{}.store(output, place);
  }
};

// With `IsUsual`, the group size and the options are the format's defaults, known when compiling.
template <class FormatType, bool IsUsual = false>
struct Quantize {
  using Format = FormatType;
  using Element = typename Format::Element;
  using Rule = typename Format::Rule;
  static constexpr bool kHasGroups = true;
  static constexpr bool kTakesMask = !Format::kHasCodes;
  static constexpr bool kIsSigned = Rule::kHasOffset;
  static constexpr bool kHasByteScales = Rule::kIsAlwaysPowerOfTwo || Rule::kHasGlobalScale;
  static constexpr int kGroupSize = IsUsual ? Format::kGroupSize : 0;
  // Such a sink only saves time: the general one can do all that it does.
  static constexpr bool kIsShortcut = IsUsual && Format::kHasAnyGroupSize;

  struct Absent {
    explicit Absent(const ScaleView&) {}
  };

  Rows codes;
  GlobalScale global;
  ScaleOptions options;
  ScaleView scales;
  std::conditional_t<kIsSigned, ScaleView, Absent> offsets;
  ScalePadding padding;

  explicit Quantize(const Quantization& job)
      : codes(job.codes),
        global(job.global_scale),
        options(job.options),
        scales(job.scales),
        offsets(job.offsets),
        padding(job.padding) {}

  __device__ __forceinline__ float global_scale(int64_t row) const {
    return Rule::kHasGlobalScale ? global.at(row) : 1.0f;
  }

  static bool fits(const Quantization& job) {
    if (!kIsShortcut) return true;
    const ScaleOptions& options = job.options;
    return job.tiling.tile_cols == Format::kGroupSize && options.qmax == Element::kLargest &&
           !options.is_power_of_two && !options.clamps && options.dtype == DType::kF32 &&
           is_moderate(options.eps);
  }

  __device__ __forceinline__ Scale scale_of(Range range, float global_scale = 1.0f) const {
    if constexpr (kIsShortcut)
      return Format::scale(range, usual_options(), global_scale);
    else
      return Format::scale(range, options, global_scale);
  }

  bool is_aligned(int chunk) const { return is_aligned_to(byte_offset<Element>(chunk), codes); }

  // Finds the group's scale, and returns the address of the chunk's codes.
  __device__ __forceinline__ const char* locate(auto place, Group& group) const {
    group.scale = kIsShortcut ? scales.strided_at(place.row, group.index) : scales.at(place.row, group.index);
    return codes.at<Element>(place.row, place.col);
  }

  // Zeros divide quickly under any scale, by dividing by 1.
  __device__ __forceinline__ bool is_quick(const Scale& scale, Range range) const {
    const bool is_exact = Divisor::is_quick(scale.value, range.magnitude()) | (range.magnitude() == 0);
    return is_exact & scale.is_usable & !(std::is_same_v<Rule, SymmetricRule> && options.clamps);
  }

  static __device__ __forceinline__ float nonzero_divisor(const Scale& scale, Range range) {
    return range.magnitude() == 0 ? 1.0f : scale.value;
  }

  static __device__ __forceinline__ float exact_inverse(const Scale& power_of_two) {
    return Rule::inverse(power_of_two) * (1 / kEncoderDivisor<Element>);
  }

  template <class T, int N>
  __device__ __forceinline__ Chunk<Element, N> encode(const Chunk<T, N>& chunk, const Scale& scale,
                                                      Range range) const {
    if constexpr (Rule::kIsAlwaysPowerOfTwo) {
      const float inverse = exact_inverse(scale);
      return encode_quotients<Element>(chunk, [&](float value, int) { return value * inverse; })
          .zero_unless(scale.is_usable);
    } else {
      if (__builtin_expect(is_quick(scale, range), 1))
        return encode_quickly(chunk, nonzero_divisor(scale, range), scale.offset);
      return encode_by_true_division(chunk, scale);
    }
  }

  template <class T, int N>
  __device__ __forceinline__ void write_codes(const Chunk<T, N>& chunk, auto place, const Scale& scale,
                                              Range range) const {
    if constexpr (Format::kHasCodes) encode(chunk, scale, range).store(codes, place);
  }

  __device__ __forceinline__ void write_scale(int64_t band, Group group, const Scale& scale) const {
    if (!group.is_first_lane) return;
    char* address = group.scale;
    __builtin_assume(__isGlobal(address));
    if constexpr (kHasByteScales)
      scales.store_byte(address, group.is_last, scale.stored);
    else if constexpr (kIsShortcut)
      global_at<uint32_t>(address) = scale.stored;
    else
      scales.store(address, group.is_last, scale.stored);
    if constexpr (kIsSigned)
      global_at<int32_t>(offsets.at(band, group.index)) = static_cast<int32_t>(scale.offset);
  }

  template <class T, int N>
  __device__ __forceinline__ void consume(const Chunk<T, N>& chunk, auto place, Group group,
                                          float global_scale) const {
    const Range range = merge_lanes<kIsSigned>(range_of<kIsSigned>(chunk), group.lanes);
    if constexpr (kIsShortcut || Rule::kHasGlobalScale) {
      // One test covers every division, and each side goes to the end, so no register has to outlive a call.
      if (__builtin_expect(is_ordinary(range, global_scale), 1)) {
        const Scale scale = Rule::template scale<Element, Divisor>(range, usual_options(), global_scale);
        encode_quickly(chunk, scale.value, 0).zero_unless(scale.is_usable).store(codes, place);
        return write_scale(place.row, group, scale);
      }
      const Scale scale = scale_of(range, global_scale);
      write_scale(place.row, group, scale);
      encode_by_true_division(chunk, scale).store(codes, place);
    } else {
      const Scale scale = scale_of(range, global_scale);
      write_codes(chunk, place, scale, range);
      write_scale(place.row, group, scale);
    }
  }

  template <int N>
  __device__ __forceinline__ void skip(auto place, Group group, const RowMask& mask) const {
    if (Format::kHasCodes && mask.fills) Chunk<Element, N>{}.store(codes, place);
    if (group.is_first_lane) scales.store_skipped(place.row, group.index, mask);
  }

 private:
  __device__ __forceinline__ ScaleOptions usual_options() const {
    return {.qmax = Element::kLargest, .eps = options.eps};
  }

  // With such an `eps` or global scale, an ordinary group's scale is zero or one that divides quickly.
  static QUANTOPS_INLINE bool is_moderate(float value) { return is_between(value, 0x1p-48f, 0x1p48f); }

  static __device__ __forceinline__ bool is_ordinary(Range range, float global_scale) {
    return (range.above <= to_bits(0x1p60f)) & is_moderate(global_scale);
  }

  template <class T, int N>
  static __device__ __forceinline__ Chunk<Element, N> encode_quickly(const Chunk<T, N>& chunk, float scale,
                                                                     float offset) {
    const auto divisor = CodeDivisor<T>::of(scale * kEncoderDivisor<Element>);
    return encode_quotients<Element>(chunk, [&](float value, int) {
      return kIsSigned ? add_offset(divisor.quotient(value), offset) : divisor.quotient(value);
    });
  }

  template <class T, int N>
  __device__ __forceinline__ Chunk<Element, N> encode_by_true_division(const Chunk<T, N>& chunk,
                                                                       const Scale& scale) const {
    if (!scale.is_usable) return {};
    return encode_slowly<Element>(chunk, scale.value, scale.offset,
                                  options.clamps ? options.qmin : -kInfinity,
                                  options.clamps ? options.qmax : kInfinity);
  }
};

// Without `IsPerColumn`, the scale and the offset are the same along a row.
template <class Element, bool IsPerColumn>
struct QuantizeStatic : SinkDefaults {
  StaticQuantization job;

  bool is_aligned(int chunk) const {
    return is_aligned_to(chunk, job.codes) && is_aligned_to(16, job.scale) && is_aligned_to(16, job.offset);
  }
  __device__ __forceinline__ const char* locate(auto place, Group&) const {
    return job.codes.at<Element>(place.row, place.col);
  }

  // The GPU's own conversion to integers takes NaN to 0.
  template <class T, int N>
  __device__ __forceinline__ void consume(const Chunk<T, N>& chunk, auto place, Group, float) const {
    const bool has_offset = kIsInteger<Element> && job.offset.is_present();
    const char* scale_row = job.scale.rows.at(place.row);
    Floats<N> values;
    if constexpr (IsPerColumn) {
      const Floats<N> scales = load_broadcast<FloatTypes, N>(job.scale, scale_row, place);
      values = chunk.widen();
      for (int i = 0; i < N; ++i) values.at[i] /= scales.at[i];
      if (has_offset) {
        const Floats<N> offsets =
            load_broadcast<OffsetTypes, N>(job.offset, job.offset.rows.at(place.row), place);
        for (int i = 0; i < N; ++i) values.at[i] = add_offset(zero_if_nan(values.at[i]), offsets.at[i]);
      }
    } else {
      const float scale = load_row_value<ScaleTypes>(job.scale.dtype, scale_row);
      const float offset =
          has_offset ? load_row_value<OffsetTypes>(job.offset.dtype, job.offset.rows.at(place.row)) : 0.0f;
      if (__builtin_expect(!Divisor::is_quick(scale, range_of<false>(chunk).above), 0)) {
        return encode_slowly<Element>(chunk, scale, offset, -kInfinity, kInfinity).store(job.codes, place);
      }
      const Divisor divisor = Divisor::of(scale);
      values = chunk.widen();
      for (float& value : values.at) value = divisor.quotient(value);
      if (has_offset) {
        for (float& value : values.at) value = add_offset(value, offset);
      }
    }
    Chunk<Element, N>::narrow(values).store(job.codes, place);
  }
};

}  // namespace quantops::cuda
