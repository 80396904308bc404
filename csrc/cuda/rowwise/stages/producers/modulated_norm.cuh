// The layer norm of diffusion blocks, with a modulation and nothing else. It has the bytes of the general
// norm and less to decide.
#pragma once

#include "cuda/rowwise/stages/producers/moments.cuh"
#include "cuda/rowwise/stages/producers/residual.cuh"

namespace quantops::cuda {

// With `Adds`, it normalizes residual + x * gate. The side operands have the values' type, and are spaced
// alike, as the chunks of one table are.
template <class T, bool Adds>
struct ModulatedNorm {
  using Value = T;
  static constexpr bool kHasRowStatistics = true;
  DenseRows x, residual, sum;
  const char *gate, *scale, *shift;
  int64_t side_stride, side_gap;
  Divider32 by_batch_rows;
  Moments moments;

  explicit ModulatedNorm(const Job& job) : ModulatedNorm(std::get<producers::Norm>(job.producer), job.cols) {}
  ModulatedNorm(const producers::Norm& given, int64_t cols)
      : x(given.x),
        residual(given.residual),
        sum(given.sum),
        gate(given.gate.rows.data),
        scale(given.mod_scale.rows.data),
        shift(given.mod_shift.rows.data),
        side_stride(given.mod_scale.rows.stride),
        side_gap(given.mod_scale.rows.batches[0].gap),
        by_batch_rows(static_cast<uint32_t>(at_least<int64_t>(given.mod_scale.rows.batches[0].rows, 1))),
        moments(cols, given.eps) {}

  __device__ __forceinline__ const char* locate(Place<true>& place) const {
    const auto at = [&](const DenseRows& rows) { return rows.at<T>(place.row, place.col); };
    return all_of(at(x), at(Adds ? residual : x), at(Adds ? sum : x), scale + side_offset(place));
  }

  template <int N>
  struct Addends {
    Chunk<T, N> x, residual, gate;
  };

  template <int N>
  __device__ __forceinline__ std::conditional_t<Adds, Addends<N>, Chunk<T, N>> fetch(
      Place<true> place) const {
    if constexpr (Adds)
      return {Chunk<T, N>::load(x, place), Chunk<T, N>::load(residual, place), load_side<N>(gate, place)};
    else
      return Chunk<T, N>::load(x, place);
  }

  template <int N>
  __device__ __forceinline__ Chunk<F32, N> compute(const Chunk<T, N>& fetched, auto) const {
    return Chunk<F32, N>::narrow(fetched.widen());
  }

  template <int N>
  __device__ __forceinline__ Chunk<F32, N> compute(const Addends<N>& fetched, auto place) const {
    const Chunk<T, N> total = gated_sum<T>(fetched.residual, fetched.x, fetched.gate.widen());
    total.store(sum, place);
    return Chunk<F32, N>::narrow(total.widen());
  }

  template <int N, int Chunks>
  __device__ __forceinline__ void finish(Chunk<F32, N> (&held)[Chunks], Chunk<T, N> (&chunks)[Chunks],
                                         auto place_of, auto sum_row) const {
    // Where there are registers for it, the modulation loads while the row is summed.
    constexpr bool kLoadsEarly = N * Chunks <= 16;
    ChunkPair<T, N> modulation[Chunks];
    const auto load = [&](int j) {
      modulation[j] = {load_side<N>(scale, place_of(j)), load_side<N>(shift, place_of(j))};
    };
    if constexpr (kLoadsEarly) unrolled<Chunks>(load);
    const float factor = moments.inverse_deviation(moments.measure(held, true, place_of, sum_row));
    unrolled<Chunks>([&](int j) {
      if constexpr (!kLoadsEarly) load(j);
      const Floats<N> scales = modulation[j].first.widen(), shifts = modulation[j].second.widen();
      Floats<N> values = held[j].widen();
      for (int i = 0; i < N; ++i) values.at[i] = values.at[i] * factor * (scales.at[i] + 1.0f) + shifts.at[i];
      chunks[j] = Chunk<T, N>::narrow(values);
    });
  }

 private:
  __device__ __forceinline__ int64_t side_offset(Place<true> place) const {
    const auto row = static_cast<uint32_t>(place.row);
    return row * side_stride + by_batch_rows.divide(row) * side_gap + byte_offset<T>(place.col);
  }

  template <int N>
  __device__ __forceinline__ Chunk<T, N> load_side(const char* operand, Place<true> place) const {
    return Chunk<T, N>::load(operand + side_offset(place), place);
  }
};

}  // namespace quantops::cuda
