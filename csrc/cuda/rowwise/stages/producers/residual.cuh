// The gated residual, whose product is rounded to the gate's type before the sum.
#pragma once

#include "cuda/rowwise/stages/producers/producer.cuh"

namespace quantops::cuda {

template <class Gate, class T, int N>
__device__ __forceinline__ Chunk<T, N> gated_sum(const Chunk<T, N>& residual, const Chunk<T, N>& update,
                                                 const Floats<N>& gates) {
  Floats<N> values = gates;
  const Floats<N> updates = update.widen(), residuals = residual.widen();
  for (int i = 0; i < N; ++i) values.at[i] *= updates.at[i];
  values = Chunk<Gate, N>::narrow(values).widen();
  for (int i = 0; i < N; ++i) values.at[i] += residuals.at[i];
  return Chunk<T, N>::narrow(values);
}

template <class T, class Rows, class Gate>
struct GatedResidual {
  using Value = T;
  Rows update, residual;
  Broadcast gate;

  explicit GatedResidual(const Job& job) : GatedResidual(std::get<producers::GatedResidual>(job.producer)) {}
  explicit GatedResidual(const producers::GatedResidual& given)
      : update(given.update), residual(given.residual), gate(given.gate) {}

  __device__ __forceinline__ void pin(int64_t row) { update.pin(row), residual.pin(row); }

  template <bool IsAligned>
  __device__ __forceinline__ const char* locate(Place<IsAligned>& place) const {
    place.side = gate.rows.at(place.row);
    return all_of(update.template at<T>(place.row, place.col), place.side);
  }

  template <int N>
  __device__ __forceinline__ ChunkPair<T, N> fetch(auto place) const {
    return {Chunk<T, N>::load(update, place), Chunk<T, N>::load(residual, place)};
  }

  template <int N>
  __device__ __forceinline__ Chunk<T, N> compute(const ChunkPair<T, N>& fetched, auto place) const {
    return gated_sum<Gate>(fetched.second, fetched.first,
                           load_broadcast<List<Gate>, N>(gate, place.side, place));
  }
};

}  // namespace quantops::cuda
