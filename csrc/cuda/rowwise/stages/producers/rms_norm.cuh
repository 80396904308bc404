// The RMS norm with a weight and nothing else, which has the bytes of the general norm and less to decide.
// `compute` gives the values whose squares are summed, and `finish` normalizes them.
#pragma once

#include "cuda/rowwise/stages/producers/moments.cuh"

namespace quantops::cuda {

template <class T, class Rows, bool Adds, bool HasOffset>
struct RmsNorm {
  using Value = T;
  static constexpr bool kHasRowStatistics = true;
  Rows x, residual, sum;
  const char* weights;
  DType weight_type;
  float inverse_cols, eps, weight_offset;

  explicit RmsNorm(const Job& job) : RmsNorm(std::get<producers::Norm>(job.producer), job.cols) {}
  RmsNorm(const producers::Norm& given, int64_t cols)
      : x(given.x),
        residual(given.residual),
        sum(given.sum),
        weights(given.weight.rows.data),
        weight_type(given.weight.dtype),
        inverse_cols(static_cast<float>(1.0 / static_cast<double>(cols))),
        eps(given.eps),
        weight_offset(given.weight_offset) {}

  __device__ __forceinline__ void pin(auto row) {
    x.pin(row);
    if constexpr (Adds) residual.pin(row), sum.pin(row);
  }

  template <bool IsAligned>
  __device__ __forceinline__ const char* locate(Place<IsAligned>& place) const {
    const auto at = [&](const Rows& rows) { return rows.template at<T>(place.row, place.col); };
    return all_of(at(x), at(Adds ? residual : x), at(Adds ? sum : x), weights + byte_offset<T>(place.col));
  }

  template <int N>
  __device__ __forceinline__ std::conditional_t<Adds, ChunkPair<T, N>, Chunk<T, N>> fetch(auto place) const {
    if constexpr (Adds)
      return {Chunk<T, N>::load(x, place), Chunk<T, N>::load(residual, place)};
    else
      return Chunk<T, N>::load(x, place);
  }

  template <int N>
  __device__ __forceinline__ Chunk<T, N> compute(const Chunk<T, N>& fetched, auto) const {
    return fetched;
  }

  template <int N>
  __device__ __forceinline__ Chunk<T, N> compute(const ChunkPair<T, N>& fetched, auto place) const {
    Floats<N> values = fetched.first.widen();
    const Floats<N> residuals = fetched.second.widen();
    for (int i = 0; i < N; ++i) values.at[i] += residuals.at[i];
    const Chunk<T, N> chunk = Chunk<T, N>::narrow(values);
    chunk.store(sum, place);
    return chunk;
  }

  template <int N, int Chunks>
  __device__ __forceinline__ void finish(const Chunk<T, N> (&held)[Chunks], Chunk<T, N> (&chunks)[Chunks],
                                         auto place_of, auto sum_row) const {
    normalize(held, place_of, sum_row,
              [&](int j, const Floats<N>& values) { chunks[j] = Chunk<T, N>::narrow(values); });
  }

  // For rows too long to hold: a finished chunk, from what `compute` read or wrote.
  template <int N>
  __device__ __forceinline__ Chunk<T, N> reload_and_finish(auto place, float, float row_sum) const {
    return Chunk<T, N>::narrow(weigh(Chunk<T, N>::load(Adds ? sum : x, place),
                                     load_weights<N, List<T, F32>>(place), inverse_rms(row_sum)));
  }

 protected:
  // Calls take(j, values) for each chunk, with its results not yet rounded.
  template <int N, int Chunks>
  __device__ __forceinline__ void normalize(const Chunk<T, N> (&held)[Chunks], auto place_of, auto sum_row,
                                            auto take) const {
    // Where there are registers for them, weights load while the squares are summed.
    const bool has_early_weights =
        decltype(place_of(0))::kIsAligned && T::kBits == 16 && weight_type == T::kId;
    using Late =
        std::conditional_t<T::kBits == 32 || decltype(place_of(0))::kIsAligned, List<F32>, List<T, F32>>;
    Chunk<T, N> early[Chunks];
    unrolled<Chunks>([&](int j) {
      auto place = place_of(j);
      if (!has_early_weights) place.count = 0;
      early[j] = Chunk<T, N>::load(weights + byte_offset<T>(place.col), place);
    });
    float sums[Chunks];
    unrolled<Chunks>([&](int j) { sums[j] = sum_of_squares(held[j]); });
    const float factor = inverse_rms(sum_row(sums, Round<0>{}));
    if (__builtin_expect(has_early_weights, 1))
      unrolled<Chunks>([&](int j) { take(j, weigh(held[j], early[j].widen(), factor)); });
    else
      unrolled<Chunks>([&](int j) { take(j, weigh(held[j], load_weights<N, Late>(place_of(j)), factor)); });
  }

 private:
  template <int N, class Types>
  __device__ __forceinline__ Floats<N> load_weights(auto place) const {
    return load_columns<Types, N>(weight_type, weights, place);
  }

  __device__ __forceinline__ float inverse_rms(float sum_of_squares) const {
    return inverse_root_mean(sum_of_squares, inverse_cols, eps);
  }

  template <int N>
  __device__ __forceinline__ Floats<N> weigh(const Chunk<T, N>& chunk, const Floats<N>& factors,
                                             float inverse_rms) const {
    Floats<N> values = chunk.widen();
    for (int i = 0; i < N; ++i)
      values.at[i] = values.at[i] * inverse_rms * (HasOffset ? factors.at[i] + weight_offset : factors.at[i]);
    return values;
  }
};

}  // namespace quantops::cuda
