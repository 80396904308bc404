// The producers that decode codes.
#pragma once

#include "cuda/rowwise/stages/producers/loads.cuh"

namespace quantops::cuda {

// `scale_code` of each, which is a plain product while `largest`, a bound on their magnitudes, fits T.
template <class T, int N>
__device__ __forceinline__ Chunk<T, N> scale_codes(Floats<N> codes, auto scale_of, float largest) {
  if (__builtin_expect(largest > T::kLargest, 0))
    unrolled<N>([&](int i) { codes.at[i] = scale_code<T>(codes.at[i], scale_of(i)); });
  else
    unrolled<N>([&](int i) { codes.at[i] *= scale_of(i); });
  return Chunk<T, N>::narrow(codes);
}

template <class T, class Rows, class Element>
struct DecodeStatic : Reader<Element, Rows> {
  using Value = T;
  Broadcast scale, zero_point;

  explicit DecodeStatic(const Job& job) : DecodeStatic(std::get<producers::DecodeStatic>(job.producer)) {}
  explicit DecodeStatic(const producers::DecodeStatic& given)
      : Reader<Element, Rows>{Rows(given.codes)}, scale(given.scale), zero_point(given.zero_point) {}

  template <bool IsAligned>
  __device__ __forceinline__ const char* locate(Place<IsAligned>& place) const {
    place.side = scale.rows.at(place.row);
    return all_of(Reader<Element, Rows>::locate(place), place.side);
  }

  template <int N>
  __device__ __forceinline__ Chunk<T, N> compute(const Chunk<Element, N>& fetched, auto place) const {
    const Floats<N> scales = load_broadcast<ScaleTypes, N>(scale, place.side, place);
    Floats<N> values;
    if (kIsInteger<Element> && zero_point.is_present()) {
      const Floats<N> zero_points =
          load_broadcast<ZeroPointTypes, N>(zero_point, zero_point.rows.at(place.row), place);
      values = fetched.widen();
      for (int i = 0; i < N; ++i) values.at[i] -= zero_points.at[i];
    } else {
      values = fetched.widen();
    }
    float largest = 0;
    for (int i = 0; i < N; ++i) largest = fmaxf(largest, fabsf(values.at[i] * scales.at[i]));
    return scale_codes<T>(values, [&](int i) { return scales.at[i]; }, largest);
  }
};

// Groups are whole multiples of `Step` values: of a chunk, or with 1 of any size.
template <class T, class Rows, class Element, int Step>
struct Decode : Reader<Element, Rows> {
  using Value = T;
  static constexpr bool kIsRagged = Step == 1;
  GlobalScale global_scale;
  std::conditional_t<kIsRagged, Divider64, Divider32> by_group_steps;
  ScaleView scales;
  Bands bands;

  explicit Decode(const Job& job) : Decode(std::get<producers::Decode>(job.producer), job.cols) {}
  Decode(const producers::Decode& given, int64_t cols)
      : Reader<Element, Rows>{Rows(given.codes)},
        global_scale(given.global_scale),
        by_group_steps(ceil_div(given.tiling.group_size(cols), Step)),
        scales(given.scales),
        bands(given.tiling) {}

  template <bool IsAligned>
  __device__ __forceinline__ const char* locate(Place<IsAligned>& place) const {
    const char* codes = Reader<Element, Rows>::locate(place);
    const uint64_t step = static_cast<uint64_t>(place.col) / Step;
    place.side = kIsRagged ? codes : scales.at(bands.of_row(place.row), by_group_steps.divide(step));
    return all_of(codes, place.side, Element::kBits == 4 ? global_scale.rows.data : codes);
  }

  template <int N>
  __device__ __forceinline__ Chunk<T, N> compute(const Chunk<Element, N>& fetched, auto place) const {
    const float global = Element::kBits == 4 ? global_scale.at(place.row) : 1.0f;
    if constexpr (kIsRagged) {
      Floats<N> values = fetched.widen();
      const int64_t band = bands.of_row(place.row);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        // The spare nibble of an odd FP4 row can lie past the last group.
        const int64_t group = at_most<int64_t>(by_group_steps.divide(place.col + i), scales.groups - 1);
        values.at[i] = scale_code<T>(values.at[i], scales.load(scales.at(band, group), global));
      }
      return Chunk<T, N>::narrow(values);
    } else {
      __builtin_assume(__isGlobal(place.side));
      const float scale = scales.load(place.side, global);
      // The codes are widened only now, or the scale's load would wait for theirs.
      return scale_codes<T>(fetched.widen(), [&](int) { return scale; }, fabsf(scale) * -Element::kLowest);
    }
  }
};

// The same for INT4, which has zero points and 16-bit scales, but no tiles, packed scales or global scale.
template <class T, class Rows, int Step>
struct DecodeInt4 : Reader<UInt4, Rows> {
  using Value = T;
  static constexpr bool kIsRagged = Step == 1;
  std::conditional_t<kIsRagged, Divider64, Divider32> by_group_steps;
  ScaleView scales, zero_points;

  explicit DecodeInt4(const Job& job) : DecodeInt4(std::get<producers::Decode>(job.producer), job.cols) {}
  DecodeInt4(const producers::Decode& given, int64_t cols)
      : Reader<UInt4, Rows>{Rows(given.codes)},
        by_group_steps(ceil_div(given.tiling.group_size(cols), Step)),
        scales(given.scales),
        zero_points(given.zero_points) {}

  template <bool IsAligned>
  __device__ __forceinline__ const char* locate(Place<IsAligned>& place) const {
    const char* codes = Reader<UInt4, Rows>::locate(place);
    place.side = kIsRagged ? codes : scales.strided_at(place.row, group_of(place.col));
    return all_of(codes, place.side, zero_points.rows.data);
  }

  template <int N>
  __device__ __forceinline__ Chunk<T, N> compute(const Chunk<UInt4, N>& fetched, auto place) const {
    if constexpr (kIsRagged) {
      Floats<N> values = fetched.widen();
      // Groups have even sizes.
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        const int64_t group = at_most(group_of(place.col + i), scales.groups - 1);
        const float scale = scales.load_float(scales.strided_at(place.row, group));
        const float offset =
            zero_points.is_present() ? zero_point_offset(*zero_points.strided_at(place.row, group)) : 0.0f;
        for (int j = i; j < i + 2; ++j) values.at[j] = scale_code<T>(values.at[j] - offset, scale);
      }
      return Chunk<T, N>::narrow(values);
    } else {
      // Nothing is widened before all three loads are in flight.
      uint32_t zero_point = UInt4::kZeroPoint;
      if (zero_points.is_present())
        zero_point = global_at<uint8_t>(zero_points.strided_at(place.row, group_of(place.col)));
      __builtin_assume(__isGlobal(place.side));
      const float scale = scales.load_float(place.side);
      asm volatile("" : "+r"(zero_point));  // or its first use would move into the branch that loads it
      static_assert(N == kPerWord<UInt4>);
      Floats<N> values;
      UInt4::unpack_less(fetched.words.at[0], zero_point, values.at);
      return scale_codes<T>(values, [&](int) { return scale; }, fabsf(scale) * UInt4::kWidestDifference);
    }
  }

 private:
  __device__ __forceinline__ int64_t group_of(int64_t col) const {
    return by_group_steps.divide(static_cast<uint64_t>(col) / Step);
  }
};

}  // namespace quantops::cuda
