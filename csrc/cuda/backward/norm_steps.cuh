// The steps of a norm's backward pass, on one thread's share of a row.
//
// With n the normalized row and t = gradient * weight / deviation, the row's gradient is
// t - n * mean(t * n) - mean(t), where only a layer norm has the last term.
#pragma once

#include "cuda/backward/share.cuh"

namespace quantops::cuda::backward {

// A row's width, for taking means.
struct Width {
  float count, inverse;

  explicit Width(int64_t cols) : count(static_cast<float>(cols)), inverse(1.0f / count) {}

  // Corrected by its remainder, so that a constant row centres on zero.
  __device__ __forceinline__ float mean(float sum) const {
    const float quotient = sum * inverse;
    return fmaf(fmaf(-quotient, count, sum), inverse, quotient);
  }

  // The second term makes NaN, and not zeros, of a row whose squares overflow.
  __device__ __forceinline__ float inverse_deviation(float squares, float eps) const {
    return rsqrtf(fmaf(squares, inverse, eps)) + 0.0f * squares;
  }
};

template <class T, class Sum, bool IsAligned, bool MayAdd>
struct NormSteps {
  static constexpr int kChunk = 8 * kChunkBytes / Sum::kBits;
  using Columns = Share<kChunk, IsAligned>;

  struct Inputs {
    Chunk<T, kShare> x;
    Chunk<Sum, kShare> residual;

    // As the forward pass rounds them.
    __device__ __forceinline__ Values rows() const {
      Values values = x.widen();
      if constexpr (MayAdd) {
        const Values added = residual.widen();
        unrolled<kShare>([&](int i) { values.at[i] += added.at[i]; });
        values = Chunk<Sum, kShare>::narrow(values).widen();
      }
      return values;
    }
  };

  static __device__ __forceinline__ Inputs fetch(const NormBackward& pass, const Columns& share,
                                                 int64_t row) {
    Inputs inputs = {share.template load<T>(pass.x.at(row), row < pass.rows), {}};
    if constexpr (MayAdd) inputs.residual = share.template load<Sum>(pass.residual, row, row < pass.rows);
    return inputs;
  }

  static __device__ __forceinline__ Chunk<T, kShare> fetch_gradient(const NormBackward& pass,
                                                                    const Columns& share, int64_t row) {
    return share.template load<T>(pass.gradient.at(row), row < pass.rows);
  }

  static __device__ __forceinline__ Chunk<Sum, kShare> fetch_sum_gradient(const NormBackward& pass,
                                                                          const Columns& share, int64_t row) {
    return share.template load<Sum>(pass.sum_gradient, row, MayAdd && row < pass.rows);
  }

  // With their offset, or ones.
  static __device__ __forceinline__ Values weights(const NormBackward& pass, const Columns& share) {
    const char* row = pass.weight.rows.data;
    const bool is_present = pass.weight.is_present();
    Values values = pass.weight.dtype == T::kId ? share.template load<T>(row, is_present).widen()
                                                : share.template load<F32>(row, is_present).widen();
    for (float& value : values.at) value += is_present ? pass.weight_offset : 1.0f;
    return values;
  }

  static __device__ __forceinline__ void centre(Values& values, const Columns& share, float mean) {
    unrolled<kShare>([&](int i) { values.at[i] = share.holds(i) ? values.at[i] - mean : 0.0f; });
  }

  static __device__ __forceinline__ float sum_of(const Values& values) {
    return sum_of_share([&](int i) { return values.at[i]; });
  }

  static __device__ __forceinline__ float squares_of(const Values& values) {
    return sum_of_share([&](int i) { return values.at[i] * values.at[i]; });
  }

  // Makes t of the gradient. It is scaled first, so that nothing is much larger than the result.
  static __device__ __forceinline__ void weigh(Values& gradient, float inverse, const Values& weights) {
    unrolled<kShare>([&](int i) { gradient.at[i] = gradient.at[i] * inverse * weights.at[i]; });
  }

  // Adds this share's terms of mean(t * n), and of mean(t) if there is room for that.
  template <int Count>
  static __device__ __forceinline__ void project(float (&means)[Count], const Values& t, const Values& n,
                                                 Width width) {
    unrolled<kShare>([&](int i) {
      const float term = t.at[i] * width.inverse;
      means[0] = fmaf(term, n.at[i], means[0]);
      if constexpr (Count == 2) means[1] += term;
    });
  }

  template <int Count>
  static __device__ __forceinline__ void store(const NormBackward& pass, const Columns& share, int64_t row,
                                               Values t, const Values& n, const float (&means)[Count],
                                               const Chunk<Sum, kShare>& sum_gradient) {
    const Values passed = sum_gradient.widen();
    const float shift = pass.centers ? means[Count - 1] : 0.0f;
    unrolled<kShare>([&](int i) {
      t.at[i] = fmaf(-n.at[i], means[0], t.at[i]);
      if constexpr (Count == 2) t.at[i] -= shift;
      if constexpr (MayAdd) t.at[i] += passed.at[i];
    });
    const bool is_live = row < pass.rows;
    if (pass.to_x.data != nullptr)
      share.template store<T>(pass.to_x.data + row * pass.to_x.stride, is_live, t);
    if (MayAdd && pass.to_residual.data != nullptr)
      share.template store<Sum>(pass.to_residual.data + row * pass.to_residual.stride, is_live, t);
  }
};

}  // namespace quantops::cuda::backward
