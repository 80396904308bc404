// Values, stored as they are.
#pragma once

#include "cuda/rowwise/stages/sinks/sink.cuh"

namespace quantops::cuda {

template <class T, class Rows>
struct Store : Ungrouped {
  Rows output;

  explicit Store(const Job& job) : output(std::get<sinks::Store>(job.sink).output) {}

  __device__ __forceinline__ void pin(auto row) { output.pin(row); }

  __device__ __forceinline__ const char* locate(auto place, Group&) const {
    return output.template at<T>(place.row, place.col);
  }

  template <int N>
  __device__ __forceinline__ void consume(const Chunk<T, N>& chunk, auto place, Group, float) const {
    chunk.store(output, place);
  }

  template <int N>
  __device__ __forceinline__ void skip(auto place, Group, const RowMask& mask) const {
    if (mask.fills) Chunk<T, N>{}.store(output, place);
  }
};

}  // namespace quantops::cuda
