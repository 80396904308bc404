// Activations, plain and gated. `Functions` is a list of one, or those from which a call picks at run time.
#pragma once

#include "cuda/rowwise/stages/producers/loads.cuh"

namespace quantops::cuda {

template <class... Functions>
__device__ __forceinline__ void with_function(List<Functions...> list, Activation id, auto body) {
  if constexpr (sizeof...(Functions) == 1)
    body(Functions{}...);
  else
    try_select(list, id, body);
}

// Multiplies by function(gates), for the norms.
template <class T, int N>
__device__ __forceinline__ void apply_output_gate(Activation function, const Chunk<T, N>& gates,
                                                  Floats<N>& values) {
  const Floats<N> wide = gates.widen();
  with_function(OutputActivations{}, function, [&]<class Function>(Function) {
    for (int i = 0; i < N; ++i) values.at[i] *= Function::apply(wide.at[i]);
  });
}

// For a kernel that always rounds this function's result before the product.
template <class Function>
struct Rounded : Function {};

template <class T, class Rows, class Functions>
struct Activate : Reader<T, Rows> {
  using Value = T;
  Activation function;

  explicit Activate(const Job& job) : Activate(std::get<producers::Activate>(job.producer)) {}
  explicit Activate(const producers::Activate& given)
      : Reader<T, Rows>{Rows(given.x)}, function(given.function) {}

  template <int N, class Place>
  __device__ __forceinline__ Chunk<T, N> compute(const Chunk<T, N>& fetched, Place place) const {
    // Each function's branch ends in a packed chunk, which saves registers where there are several.
    Chunk<T, N> result = fetched;
    with_function(Functions{}, function, [&]<class Function>(Function) {
      Floats<N> values = fetched.widen();
      for (int i = 0; i < N; ++i) {
        const float activated = Function::apply(values.at[i]);
        values.at[i] = KeepsZero<Function> || (Place::kIsAligned ? 0 : i) < place.count ? activated : 0.0f;
      }
      result = Chunk<T, N>::narrow(values);
    });
    return result;
  }
};

template <class T, class Rows, class Functions>
struct Gated {
  using Value = T;
  Rows x;
  int64_t cols_to_up;
  float limit;
  bool has_limit;
  Activation function;
  bool rounds_activation;

  explicit Gated(const Job& job) : Gated(std::get<producers::Gated>(job.producer)) {}
  explicit Gated(const producers::Gated& given)
      : x(given.x),
        cols_to_up(given.up_offset / (T::kBits / 8)),
        limit(given.limit.value_or(0)),
        has_limit(given.limit),
        function(given.function),
        rounds_activation(given.rounds_activation) {}

  __device__ __forceinline__ void pin(int64_t row) { x.pin(row); }

  template <bool IsAligned>
  __device__ __forceinline__ const char* locate(Place<IsAligned>& place) const {
    return x.template at<T>(place.row, is_interleaved() ? 2 * place.col : place.col);
  }

  template <int N>
  __device__ __forceinline__ ChunkPair<T, N> fetch(auto place) const {
    const char* address = locate(place);
    auto first = place, second = place;
    if (is_interleaved()) first.count = min(2 * place.count, N), second.count = 2 * place.count - first.count;
    return {Chunk<T, N>::load(address, first),
            Chunk<T, N>::load(address + byte_offset<T>(is_interleaved() ? N : cols_to_up), second)};
  }

  template <int N, class Place>
  __device__ __forceinline__ Chunk<T, N> compute(const ChunkPair<T, N>& fetched, Place) const {
    Chunk<T, N> result = {};
    with_function(Functions{}, function,
                  [&]<class Function>(Function) { result = apply<Function>(fetched); });
    return result;
  }

 private:
  __device__ __forceinline__ bool is_interleaved() const {
    bool answer = false;
    with_function(Functions{}, function, [&]<class Function>(Function) { answer = Function::kInterleaved; });
    return answer;
  }

  template <class Function>
  __device__ __forceinline__ bool rounds(List<Function>) const {
    return false;
  }
  template <class Function>
  __device__ __forceinline__ bool rounds(List<Rounded<Function>>) const {
    return true;
  }
  __device__ __forceinline__ bool rounds(AllGatings) const { return __builtin_expect(rounds_activation, 0); }

  template <class Function, int N>
  __device__ __forceinline__ Chunk<T, N> apply(const ChunkPair<T, N>& fetched) const {
    static_assert(KeepsZero<Function> || Function::factor(0) == 0, "padding has to stay zero");
    const Floats<N> first = fetched.first.widen(), second = fetched.second.widen();
    Floats<N> gate = first, up = second;
    if constexpr (Function::kInterleaved) {
      for (int i = 0; i < N / 2; ++i) {
        gate.at[i] = first.at[2 * i], gate.at[N / 2 + i] = second.at[2 * i];
        up.at[i] = first.at[2 * i + 1], up.at[N / 2 + i] = second.at[2 * i + 1];
      }
    }
    if (__builtin_expect(has_limit, Function::kInterleaved)) {
      for (int i = 0; i < N; ++i) apply_limit(gate.at[i], up.at[i], limit);
    }
    if constexpr (IsPlainProduct<Function> && T::kBits == 16) {
      if (rounds(Functions{})) {
        for (float& value : gate.at) value = Function::apply(value);
        gate = Chunk<T, N>::narrow(gate).widen();
        for (int i = 0; i < N; ++i) gate.at[i] *= up.at[i];
        return Chunk<T, N>::narrow(gate);
      }
    }
    for (int i = 0; i < N; ++i) gate.at[i] = apply_gated<Function>(gate.at[i], up.at[i]);
    return Chunk<T, N>::narrow(gate);
  }
};

}  // namespace quantops::cuda
