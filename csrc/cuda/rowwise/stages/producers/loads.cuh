// Values as they are in memory.
#pragma once

#include "cuda/rowwise/stages/producers/producer.cuh"

namespace quantops::cuda {

// What every producer with one input does to read it.
template <class Stored, class Rows>
struct Reader {
  Rows x;

  __device__ __forceinline__ void pin(auto row) { x.pin(row); }

  template <bool IsAligned>
  __device__ __forceinline__ const char* locate(Place<IsAligned>& place) const {
    return x.template at<Stored>(place.row, place.col);
  }

  template <int N>
  __device__ __forceinline__ Chunk<Stored, N> fetch(auto place) const {
    return Chunk<Stored, N>::load(x, place);
  }
};

template <class T, class Rows>
struct Load : Reader<T, Rows> {
  using Value = T;

  explicit Load(const Job& job) : Reader<T, Rows>{Rows(std::get<producers::Load>(job.producer).x)} {}

  template <int N>
  __device__ __forceinline__ Chunk<T, N> compute(const Chunk<T, N>& fetched, auto) const {
    return fetched;
  }
};

// The index is read with the values, since an earlier kernel may write it.
template <class T>
struct Gather {
  using Value = T;

  DenseRows x;
  Integers indices;

  explicit Gather(const Job& job) : Gather(std::get<producers::Gather>(job.producer)) {}
  explicit Gather(const producers::Gather& given) : x(given.x), indices(given.indices) {}

  __device__ __forceinline__ void pin(int64_t) {}

  template <bool IsAligned>
  __device__ __forceinline__ const char* locate(Place<IsAligned>& place) const {
    return all_of(x.at<T>(0, place.col), indices.data);
  }

  template <int N>
  __device__ __forceinline__ Chunk<T, N> fetch(auto place) const {
    place.row = indices[place.row];
    return Chunk<T, N>::load(x, place);
  }

  template <int N>
  __device__ __forceinline__ Chunk<T, N> compute(const Chunk<T, N>& fetched, auto) const {
    return fetched;
  }
};

template <class Rows>
struct LoadE4M3 : Reader<E4M3, Rows> {
  using Value = F32;
  GlobalScale global_scale;

  explicit LoadE4M3(const Job& job) : LoadE4M3(std::get<producers::LoadE4M3>(job.producer)) {}
  explicit LoadE4M3(const producers::LoadE4M3& given)
      : Reader<E4M3, Rows>{Rows(given.x)}, global_scale(given.global_scale) {}

  template <int N>
  __device__ __forceinline__ Chunk<F32, N> compute(const Chunk<E4M3, N>& fetched, auto place) const {
    const float factor = producers::e4m3_factor(global_scale, place.row);
    Floats<N> values = fetched.widen();
    for (float& value : values.at) value *= factor;
    return Chunk<F32, N>::narrow(values);
  }
};

}  // namespace quantops::cuda
