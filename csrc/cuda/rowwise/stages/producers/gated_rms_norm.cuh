// The RMS norm with a weight and an output gate, which has the bytes of the general norm. It loads the gates
// together with the values.
#pragma once

#include "cuda/rowwise/stages/producers/activations.cuh"
#include "cuda/rowwise/stages/producers/rms_norm.cuh"

namespace quantops::cuda {

template <class T, class Rows>
struct GatedRmsNorm : RmsNorm<T, Rows, false, false> {
  using Norm = RmsNorm<T, Rows, false, false>;
  Rows gates;
  Activation function;

  explicit GatedRmsNorm(const Job& job) : GatedRmsNorm(std::get<producers::Norm>(job.producer), job.cols) {}
  GatedRmsNorm(const producers::Norm& given, int64_t cols)
      : Norm(given, cols), gates(given.output_gate), function(given.output_activation) {}

  __device__ __forceinline__ void pin(int64_t row) { Norm::pin(row), gates.pin(row); }

  __device__ __forceinline__ const char* locate(Place<true>& place) const {
    return all_of(Norm::locate(place), gates.template at<T>(place.row, place.col));
  }

  template <int N>
  __device__ __forceinline__ ChunkPair<T, N> fetch(Place<true> place) const {
    return {Chunk<T, N>::load(this->x, place), Chunk<T, N>::load(gates, place)};
  }

  template <int N>
  __device__ __forceinline__ ChunkPair<T, N> compute(const ChunkPair<T, N>& fetched, Place<true>) const {
    return fetched;
  }

  template <int N, int Chunks, class PlaceOf, class SumRow>
  __device__ __forceinline__ void finish(const ChunkPair<T, N> (&held)[Chunks], Chunk<T, N> (&chunks)[Chunks],
                                         PlaceOf place_of, SumRow sum_row) const {
    Chunk<T, N> rows[Chunks];
    unrolled<Chunks>([&](int j) { rows[j] = held[j].first; });
    this->normalize(rows, place_of, sum_row, [&](int j, Floats<N> values) {
      apply_output_gate(function, held[j].second, values);
      chunks[j] = Chunk<T, N>::narrow(values);
    });
  }
};

}  // namespace quantops::cuda
