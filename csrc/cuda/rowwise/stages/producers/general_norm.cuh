// Every RMS and layer norm. Its options are read at run time, and are the same for a whole warp.
#pragma once

#include "cuda/rowwise/stages/producers/activations.cuh"
#include "cuda/rowwise/stages/producers/moments.cuh"

namespace quantops::cuda {

// `Sum` is the type of the residual and of the sum, or void without them. A thread holds float32 values until
// they are final. The side operands have to be pinned, so it needs a row map with several strides.
template <class T, class Sum>
struct GeneralNorm {
  using Value = T;
  static constexpr bool kHasRowStatistics = true, kAdds = !std::is_void_v<Sum>;
  using Normalized = std::conditional_t<kAdds, Sum, T>;
  producers::Norm given;
  Moments moments;

  explicit GeneralNorm(const Job& job)
      : given(std::get<producers::Norm>(job.producer)), moments(job.cols, given.eps) {}

  __device__ __forceinline__ void pin(int64_t row) {
    given.x.pin(row), given.mod_scale.rows.pin(row), given.mod_shift.rows.pin(row);
    if constexpr (kAdds) given.residual.pin(row), given.sum.pin(row), given.gate.rows.pin(row);
  }

  template <bool IsAligned>
  __device__ __forceinline__ const char* locate(Place<IsAligned>& place) const {
    const char* x = given.x.at<T>(place.row, place.col);
    return all_of(x, given.weight.rows.data, given.bias.rows.data, kAdds ? given.residual.data : x);
  }

  template <int N>
  struct Addends {
    Chunk<T, N> x;
    Chunk<Normalized, N> residual;
  };

  template <int N>
  __device__ __forceinline__ std::conditional_t<kAdds, Addends<N>, Chunk<T, N>> fetch(auto place) const {
    if constexpr (kAdds)
      return {Chunk<T, N>::load(given.x, place), Chunk<Normalized, N>::load(given.residual, place)};
    else
      return Chunk<T, N>::load(given.x, place);
  }

  template <int N>
  __device__ __forceinline__ Chunk<F32, N> compute(const Chunk<T, N>& fetched, auto) const {
    return Chunk<F32, N>::narrow(fetched.widen());
  }

  template <int N>
  __device__ __forceinline__ Chunk<F32, N> compute(const Addends<N>& fetched, auto place) const {
    Floats<N> values;
    if (given.gate.is_present()) {
      // The gate first, or its load would wait for the values'.
      values = load_broadcast<List<T, F32>, N>(given.gate, given.gate.rows.data, place);
      const Floats<N> x = fetched.x.widen();
      for (int i = 0; i < N; ++i) values.at[i] *= x.at[i];
      if (given.gate.dtype == Normalized::kId) values = Chunk<Normalized, N>::narrow(values).widen();
    } else {
      values = fetched.x.widen();
    }
    const Floats<N> residuals = fetched.residual.widen();
    for (int i = 0; i < N; ++i) values.at[i] += residuals.at[i];
    const auto sum = Chunk<Normalized, N>::narrow(values);
    sum.store(given.sum, place);
    return Chunk<F32, N>::narrow(sum.widen());
  }

  template <int N, int Chunks>
  __device__ __forceinline__ void finish(Chunk<F32, N> (&held)[Chunks], Chunk<T, N> (&chunks)[Chunks],
                                         auto place_of, auto sum_row) const {
    normalize(held, chunks, place_of, moments.measure(held, centers(), place_of, sum_row));
  }

  // For rows too long to hold, the same in pieces.

  __device__ __forceinline__ bool centers() const { return given.centers; }
  __device__ __forceinline__ float mean_of(float sum) const { return moments.mean_of(sum); }

  // What `compute` read or wrote, less the mean.
  template <int N>
  __device__ __forceinline__ Chunk<F32, N> reload(auto place, float mean) const {
    const auto stored = Chunk<Normalized, N>::load(kAdds ? given.sum : given.x, place);
    return Moments::centered(Chunk<F32, N>::narrow(stored.widen()), place, mean);
  }

  template <int N>
  __device__ __forceinline__ Chunk<T, N> reload_and_finish(auto place, float mean, float squares) const {
    const Chunk<F32, N> held[] = {reload<N>(place, mean)};
    Chunk<T, N> chunks[1];
    normalize(held, chunks, [&](int) { return place; }, squares);
    return chunks[0];
  }

 private:
  template <int N, int Chunks>
  __device__ __forceinline__ void normalize(const Chunk<F32, N> (&held)[Chunks],
                                            Chunk<T, N> (&chunks)[Chunks], auto place_of,
                                            float squares) const {
    const float factor = moments.inverse_deviation(squares);
    Floats<N> values[Chunks];
    unrolled<Chunks>([&](int j) {
      values[j] = held[j].widen();
      for (float& value : values[j].at) value *= factor;
    });
    const auto plus = [](float value, float term) { return value + term; };
    apply(given.weight, values, place_of,
          [&](float value, float weight) { return value * (weight + given.weight_offset); });
    apply(given.bias, values, place_of, plus);
    apply(given.mod_scale, values, place_of, [](float value, float scale) { return value * (scale + 1.0f); });
    apply(given.mod_shift, values, place_of, plus);
    // The gate is not pinned, so that calls without one keep no registers for it.
    if (!kAdds && __builtin_expect(given.gates_output(), 0)) {
      const char* gates = given.output_gate.at(place_of(0).row);
      unrolled<Chunks>([&](int j) {
        const auto place = place_of(j);
        gate_in_pieces(Chunk<T, N>::load(gates + byte_offset<T>(place.col), place), values[j]);
      });
    }
    unrolled<Chunks>(
        [&](int j) { chunks[j] = Chunk<T, N>::narrow(values[j]).zero_unless(place_of(j).count > 0); });
  }

  // A whole chunk at once would take registers from every call, with a gate or not.
  template <int N>
  __device__ __forceinline__ void gate_in_pieces(const Chunk<T, N>& gates, Floats<N>& values) const {
    constexpr int kSize = 4;
    using Piece = Chunk<T, kSize>;
    unrolled<N / kSize>([&](int k) {
      Piece piece;
      Floats<kSize> some;
      for (int i = 0; i < Piece::kWords; ++i) piece.words.at[i] = gates.words.at[k * Piece::kWords + i];
      for (int i = 0; i < kSize; ++i) some.at[i] = values.at[k * kSize + i];
      apply_output_gate(given.output_activation, piece, some);
      for (int i = 0; i < kSize; ++i) values.at[k * kSize + i] = some.at[i];
    });
  }

  // Each branch takes all of a thread's chunks, so that their loads are in flight together.
  template <int N, int Chunks, class PlaceOf, class Combine>
  static __device__ __forceinline__ void apply(const Broadcast& operand, Floats<N> (&values)[Chunks],
                                               PlaceOf place_of, Combine combine) {
    if (!operand.is_present()) return;
    const auto by_column = [&]<class Type>(Type) {
      unrolled<Chunks>([&](int j) {
        const Floats<N> terms = load_columns<List<Type>, N>(Type::kId, operand.rows.data, place_of(j));
        for (int i = 0; i < N; ++i) values[j].at[i] = combine(values[j].at[i], terms.at[i]);
      });
    };
    if (__builtin_expect(operand.is_per_column & (operand.dtype == T::kId), 1)) return by_column(T{});
    if (T::kBits == 16 && operand.is_per_column) return by_column(F32{});
    const float term = load_row_value<List<T, F32>>(operand.dtype, operand.rows.data);
    unrolled<Chunks>([&](int j) {
      for (float& value : values[j].at) value = combine(value, term);
    });
  }
};

}  // namespace quantops::cuda
