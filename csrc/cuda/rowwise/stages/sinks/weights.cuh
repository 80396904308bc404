// How much each value's squared error counts in a scale search.
#pragma once

#include "cuda/primitives/ranges.cuh"
#include "quantops/importance.h"
#include "quantops/jobs.h"

namespace quantops::cuda {

// The compiler drops the products with these.
struct EqualWeights {
  EqualWeights() = default;
  explicit EqualWeights(const sinks::Quantize&) {}

  template <int N>
  __device__ __forceinline__ Floats<N> of_group(auto, int) const {
    Floats<N> ones;
    for (float& each : ones.at) each = 1.0f;
    return ones;
  }
};

struct GivenWeights {
  SideRows rows;

  explicit QUANTOPS_INLINE GivenWeights(const SideRows& given) : rows(given) {}
  explicit GivenWeights(const sinks::Quantize& sink) : rows(sink.importance.rows) {}

  template <int N>
  __device__ __forceinline__ Floats<N> load(auto place) const {
    return Chunk<F32, N>::load(rows.at<F32>(place.row, place.col), place).widen();
  }

  template <int N>
  static __device__ __forceinline__ uint32_t largest_rank(const Floats<N>& weights) {
    uint32_t rank = 0;
    for (const float weight : weights.at) rank = max(rank, Importance::rank(weight));
    return rank;
  }

  // For a group of `lanes` threads. The whole warp calls it.
  static __device__ __forceinline__ Importance over_lanes(uint32_t rank, int lanes) {
    return Importance::of(merge_lanes<false>({rank, 0}, lanes).above);
  }

  template <int N>
  static __device__ __forceinline__ Floats<N> relative(Floats<N> weights, Importance importance) {
    for (float& weight : weights.at) weight = importance.relative(weight);
    return weights;
  }

  // Where each lane holds one chunk of the group.
  template <int N>
  __device__ __forceinline__ Floats<N> of_group(auto place, int lanes) const {
    const Floats<N> weights = load<N>(place);
    return relative(weights, over_lanes(largest_rank(weights), lanes));
  }
};

}  // namespace quantops::cuda
