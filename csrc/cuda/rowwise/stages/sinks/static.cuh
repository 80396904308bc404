// Codes with a scale and a zero point that the caller gives.
#pragma once

#include "cuda/primitives/ranges.cuh"
#include "cuda/rowwise/stages/sinks/encoder.cuh"
#include "cuda/rowwise/stages/sinks/sink.cuh"

namespace quantops::cuda {

// Without `IsPerColumn`, the scale and the zero point are the same along a row.
template <class Element, class Rows, bool IsPerColumn>
struct QuantizeStatic : Ungrouped {
  Rows codes;
  Broadcast scale, zero_point;
  float* scale_copy;

  explicit QuantizeStatic(const Job& job) : QuantizeStatic(std::get<sinks::QuantizeStatic>(job.sink)) {}
  explicit QuantizeStatic(const sinks::QuantizeStatic& given)
      : codes(given.codes), scale(given.scale), zero_point(given.zero_point), scale_copy(given.scale_copy) {}

  __device__ __forceinline__ void pin(int64_t row) { codes.pin(row); }

  __device__ __forceinline__ const char* locate(auto place, Group&) const {
    return codes.template at<Element>(place.row, place.col);
  }

  __device__ __forceinline__ float global_scale(int64_t row) const {
    return IsPerColumn ? 1.0f : load_row_value<ScaleTypes>(scale.dtype, scale.rows.at(row));
  }

  __device__ __forceinline__ void copy_scale() const
    requires(!IsPerColumn)
  {
    *scale_copy = global_scale(0);
  }

  template <int N>
  __device__ __forceinline__ void skip(auto place, Group, const RowMask& mask) const {
    if (mask.fills) Chunk<Element, N>{}.store(codes, place);
  }

  // The GPU's own conversion to integers takes NaN to 0.
  template <class T, int N>
  __device__ __forceinline__ void consume(const Chunk<T, N>& chunk, auto place, Group, float of_row) const {
    const bool has_zero_point = kIsInteger<Element> && zero_point.is_present();
    Floats<N> values;
    if constexpr (IsPerColumn) {
      const Floats<N> scales = load_broadcast<FloatTypes, N>(scale, scale.rows.at(place.row), place);
      values = chunk.widen();
      for (int i = 0; i < N; ++i) values.at[i] /= scales.at[i];
      if (has_zero_point) {
        const Floats<N> zeros =
            load_broadcast<ZeroPointTypes, N>(zero_point, zero_point.rows.at(place.row), place);
        for (int i = 0; i < N; ++i) values.at[i] = add_zero_point(zero_if_nan(values.at[i]), zeros.at[i]);
      }
    } else {
      const float zero = has_zero_point
                             ? load_row_value<ZeroPointTypes>(zero_point.dtype, zero_point.rows.at(place.row))
                             : 0.0f;
      if constexpr (T::kBits == 16) {
        // This divisor takes Inf to Inf, so the values need no check.
        if (__builtin_expect(!has_zero_point & Divisor::is_exact(of_row, 0), 1)) {
          const auto divisor = ShortDivisor::of(of_row);
          return encode_quotients<Element>(chunk, [&](float value, int) { return divisor.quotient(value); })
              .store(codes, place);
        }
      }
      constexpr bool kIsLastResort = T::kBits == 16 && !kIsInteger<Element>;
      if (kIsLastResort || __builtin_expect(!Divisor::is_exact(of_row, range_of<false>(chunk).above), 0))
        return encode_slowly<Element>(chunk, of_row, zero, -kInfinity, kInfinity).store(codes, place);
      const Divisor divisor = Divisor::of(of_row);
      values = chunk.widen();
      for (float& value : values.at) value = divisor.quotient(value);
      if (has_zero_point) {
        for (float& value : values.at) value = add_zero_point(value, zero);
      }
    }
    Chunk<Element, N>::narrow(values).store(codes, place);
  }
};

}  // namespace quantops::cuda
