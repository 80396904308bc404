// The Hadamard transform. It needs no operand, so it wraps a producer, and any shape that takes one takes
// both.
#pragma once

#include "cuda/rowwise/stages/producers/producer.cuh"

namespace quantops::cuda {

// The chunks of a block lie on adjacent lanes, and the whole warp computes together.
template <class Producer>
struct Rotated : Producer {
  static constexpr bool kUsesWarp = true;

  int size;
  float factor;

  explicit Rotated(const Job& job) : Producer(job), size(job.hadamard.size), factor(job.hadamard.factor()) {}

  __device__ __forceinline__ auto compute(const auto& fetched, auto place) const {
    if constexpr (HasRowStatistics<Producer>)
      return Producer::compute(fetched, place);
    else
      return rotate(Producer::compute(fetched, place));
  }

  template <class Finished, int Chunks>
  __device__ __forceinline__ void finish(auto& held, Finished (&chunks)[Chunks], auto place_of,
                                         auto sum_row) const {
    Producer::finish(held, chunks, place_of, sum_row);
    unrolled<Chunks>([&](int j) { chunks[j] = rotate(chunks[j]); });
  }

 private:
  template <class T, int N>
  __device__ __forceinline__ Chunk<T, N> rotate(const Chunk<T, N>& chunk) const {
    static_assert(N <= transforms::Hadamard::kSmallest);
    if (size == 0) return chunk;
    Floats<N> values = chunk.widen();
#pragma unroll
    for (int distance = 1; distance < N; distance *= 2) {
      unrolled<N>([&](int i) {
        if (i & distance) return;
        const float a = values.at[i], b = values.at[i + distance];
        values.at[i] = a + b, values.at[i + distance] = a - b;
      });
    }
#pragma unroll 1
    for (int lanes = 1; lanes * N < size; lanes *= 2) {
      const float sign = threadIdx.x & lanes ? -1.0f : 1.0f;
      for (float& value : values.at) value = fmaf(value, sign, __shfl_xor_sync(kFullWarp, value, lanes));
    }
    for (float& value : values.at) value *= factor;
    return Chunk<T, N>::narrow(values);
  }
};

}  // namespace quantops::cuda
