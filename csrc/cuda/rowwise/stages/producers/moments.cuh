// A row's mean and deviation, for the norms that hold float32 values and have to agree to the bit.
#pragma once

#include "cuda/primitives/sums.cuh"
#include "cuda/rowwise/stages/producers/producer.cuh"

namespace quantops::cuda {

// NaN, and not zero, if the squares overflow.
__device__ __forceinline__ float inverse_root_mean(float squares, float inverse_cols, float eps) {
  return rsqrtf(fmaf(squares, 0.0f, squares * inverse_cols + eps));
}

class Moments {
 public:
  Moments(int64_t cols, float eps)
      : cols_(static_cast<float>(cols)),
        inverse_cols_(static_cast<float>(1.0 / static_cast<double>(cols))),
        eps_(eps) {}

  // With its remainder added back, so that the mean of a constant row is that constant.
  __device__ __forceinline__ float mean_of(float sum) const {
    const float estimate = sum * inverse_cols_;
    return fmaf(fmaf(-estimate, cols_, sum), inverse_cols_, estimate);
  }

  __device__ __forceinline__ float inverse_deviation(float squares) const {
    return inverse_root_mean(squares, inverse_cols_, eps_);
  }

  // Centres a thread's share of a row if asked to, and returns the row's sum of squares.
  template <int N, int Chunks>
  __device__ __forceinline__ float measure(Chunk<F32, N> (&held)[Chunks], bool centers, auto place_of,
                                           auto sum_row) const {
    float sums[Chunks];
    if (centers) {
      unrolled<Chunks>([&](int j) { sums[j] = sum_of_values(held[j]); });
      const float mean = mean_of(sum_row(sums, Round<0>{}));
      unrolled<Chunks>([&](int j) { held[j] = centered(held[j], place_of(j), mean); });
    }
    unrolled<Chunks>([&](int j) { sums[j] = sum_of_squares(held[j]); });
    return sum_row(sums, Round<1>{});
  }

  template <int N, bool IsAligned>
  static __device__ __forceinline__ Chunk<F32, N> centered(const Chunk<F32, N>& chunk, Place<IsAligned> place,
                                                           float mean) {
    Floats<N> values = chunk.widen();
    for (int i = 0; i < N; ++i) values.at[i] -= (IsAligned ? 0 : i) < place.count ? mean : 0.0f;
    return Chunk<F32, N>::narrow(values);
  }

 private:
  float cols_, inverse_cols_, eps_;
};

}  // namespace quantops::cuda
