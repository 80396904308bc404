// Producers make a thread's chunk of values in two steps: `fetch` only loads, so that a kernel can have
// all its loads in flight before it calls `compute`. Values past a chunk's count come out as zero.
#pragma once

#include "cuda/chunk.cuh"

namespace quantops::cuda {

template <class Type>
struct ProducerOf {
  using T = Type;
  static constexpr bool kIsGated = false;
  static constexpr bool kIsNorm = false;
  static constexpr bool kIsPlainLoad = false;
  static constexpr bool kReadsTwo = false;
  static constexpr bool kLocatesFactor = false;
  // Whether a grid of about one wave holds back the next kernel. That slows most kernels more than it saves.
  static constexpr bool kMayDelayNextKernel = false;
  // Without fused kernels for irregular calls, those are stored and then quantized.
  static constexpr bool kFusesIrregular = true;
  // Values in a chunk: 16 bytes for each store, and 32 bytes of each input for a quantized one.
  static constexpr int kStoredChunk = 128 / T::kBits;
  static constexpr int kQuantizedChunk = 256 / T::kBits;

  // With `kLocatesFactor`, a first step that reads no memory. Only the chunk kernels take it.
  __device__ __forceinline__ void locate(auto&) const {}
};

template <class T>
struct Load : ProducerOf<T> {
  static constexpr bool kIsPlainLoad = true;
  Rows x;

  explicit Load(const Source& source) : x(source.x) {}

  __device__ __forceinline__ const char* first_address(auto place) const {
    return x.at<T>(place.row, place.col);
  }

  template <int N>
  __device__ __forceinline__ Chunk<T, N> fetch(auto place) const {
    return Chunk<T, N>::load(x, place);
  }

  template <int N>
  __device__ __forceinline__ Chunk<T, N> compute(const Chunk<T, N>& fetched, auto) const {
    return fetched;
  }
};

struct LoadE4M3 : ProducerOf<F32> {
  static constexpr int kQuantizedChunk = 16;
  Rows x;
  GlobalScale global_scale;

  explicit LoadE4M3(const Source& source) : x(source.x), global_scale(source.global_scale) {}

  __device__ __forceinline__ const char* first_address(auto place) const {
    return x.at<E4M3>(place.row, place.col);
  }

  template <int N>
  __device__ __forceinline__ Chunk<E4M3, N> fetch(auto place) const {
    return Chunk<E4M3, N>::load(x, place);
  }

  template <int N>
  __device__ __forceinline__ Chunk<F32, N> compute(const Chunk<E4M3, N>& fetched, auto place) const {
    const float factor = e4m3_source_factor(global_scale, place.row);
    Floats<N> values = fetched.widen();
    for (float& value : values.at) value *= factor;
    return Chunk<F32, N>::narrow(values);
  }
};

template <class T, class Function>
struct Activate : Load<T> {
  static constexpr bool kIsPlainLoad = false;
  static constexpr bool kFusesIrregular = false;
  using Load<T>::Load;

  template <int N>
  __device__ __forceinline__ Chunk<T, N> compute(const Chunk<T, N>& fetched, auto) const {
    Floats<N> values = fetched.widen();
    for (float& value : values.at) value = Function::apply(value);
    return Chunk<T, N>::narrow(values);
  }
};

template <class T, int N>
struct ChunkPair {
  Chunk<T, N> first, second;
};

template <class T, class Function>
struct Gated : ProducerOf<T> {
  static constexpr bool kIsGated = true;
  static constexpr bool kReadsTwo = true;
  Rows x;
  int64_t cols;
  float limit;
  bool has_limit;

  explicit Gated(const Source& source)
      : x(source.x), cols(source.cols), limit(source.limit), has_limit(source.has_limit) {}

  __device__ __forceinline__ const char* first_address(auto place) const {
    return x.at<T>(place.row, Function::kInterleaved ? 2 * place.col : place.col);
  }

  template <int N>
  __device__ __forceinline__ ChunkPair<T, N> fetch(auto place) const {
    const char* address = first_address(place);
    if constexpr (Function::kInterleaved) {
      auto first = place, second = place;
      first.count = min(2 * place.count, N), second.count = 2 * place.count - first.count;
      return {Chunk<T, N>::load(address, first), Chunk<T, N>::load(address + byte_offset<T>(N), second)};
    } else {
      return {Chunk<T, N>::load(address, place), Chunk<T, N>::load(address + byte_offset<T>(cols), place)};
    }
  }

  template <int N>
  __device__ __forceinline__ Chunk<T, N> compute(const ChunkPair<T, N>& fetched, auto) const {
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
    for (int i = 0; i < N; ++i) gate.at[i] = apply_gated<Function>(gate.at[i], up.at[i]);
    return Chunk<T, N>::narrow(gate);
  }
};

template <class T, class Gate>
struct GatedResidual : ProducerOf<T> {
  static constexpr bool kLocatesFactor = true;
  static constexpr bool kMayDelayNextKernel = true;
  static constexpr bool kReadsTwo = true;
  Rows update, residual;
  Broadcast gate;

  explicit GatedResidual(const Source& source)
      : update(source.x), residual(source.second), gate(source.factor) {}

  __device__ __forceinline__ void locate(auto& place) const { place.factor = gate.rows.at(place.row); }

  __device__ __forceinline__ const char* first_address(auto place) const {
    return update.at<T>(place.row, place.col);
  }

  template <int N>
  __device__ __forceinline__ ChunkPair<T, N> fetch(auto place) const {
    return {Chunk<T, N>::load(update, place), Chunk<T, N>::load(residual, place)};
  }

  template <int N>
  __device__ __forceinline__ Chunk<T, N> compute(const ChunkPair<T, N>& fetched, auto place) const {
    Floats<N> values = load_broadcast<List<Gate>, N>(gate, place.factor, place);
    const Floats<N> updates = fetched.first.widen(), residuals = fetched.second.widen();
    for (int i = 0; i < N; ++i) values.at[i] *= updates.at[i];
    values = Chunk<Gate, N>::narrow(values).widen();
    for (int i = 0; i < N; ++i) values.at[i] += residuals.at[i];
    return Chunk<T, N>::narrow(values);
  }
};

// `compute` gives the values whose squares are summed, and `normalize` finishes them.
template <class T, bool Adds>
struct RmsNorm : ProducerOf<T> {
  static constexpr bool kIsNorm = true;
  static constexpr bool kReadsTwo = Adds;
  static constexpr bool kFusesIrregular = false;
  static constexpr int kStoredChunk = 8;
  Rows x, residual, sum;
  const char* weights;
  DType weight_type;
  float inverse_cols, eps;

  explicit RmsNorm(const Source& source)
      : x(source.x),
        residual(source.second),
        sum(source.sum),
        weights(source.factor.rows.data),
        weight_type(source.factor.dtype),
        inverse_cols(source.cols == 0 ? 0.0f : static_cast<float>(1.0 / static_cast<double>(source.cols))),
        eps(source.eps) {}

  __device__ __forceinline__ void compute_addresses_now(auto place, const char* output) const {
    const auto at = [&](Rows rows) { return Adds ? rows.at<T>(place.row, place.col) : output; };
    compute_now(x.at<T>(place.row, place.col), at(residual), at(sum), weights + byte_offset<T>(place.col),
                output);
  }

  template <int N>
  __device__ __forceinline__ auto fetch(auto place) const {
    if constexpr (Adds)
      return ChunkPair<T, N>{Chunk<T, N>::load(x, place), Chunk<T, N>::load(residual, place)};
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

  // Where there are registers for them, weights load while the squares are summed.
  template <bool IsRegular>
  __device__ __forceinline__ bool has_early_weights(Place<IsRegular>) const {
    return IsRegular && T::kBits == 16 && weight_type == T::kId;
  }

  template <int N>
  __device__ __forceinline__ Chunk<T, N> fetch_weights(auto place) const {
    if (!has_early_weights(place)) place.count = 0;
    return Chunk<T, N>::load(weights + byte_offset<T>(place.col), place);
  }

  template <int N>
  __device__ __forceinline__ Floats<N> load_weights(auto place) const {
    using Types = std::conditional_t<T::kBits == 32 || decltype(place)::kIsRegular, List<F32>, List<T, F32>>;
    return load_columns<Types, N>(weight_type, weights, place);
  }

  __device__ __forceinline__ float inverse_rms(float sum_of_squares) const {
    return rsqrtf(sum_of_squares * inverse_cols + eps);
  }

  template <int N>
  static __device__ __forceinline__ Chunk<T, N> normalize(const Chunk<T, N>& chunk, const Floats<N>& weights,
                                                          float inverse_rms) {
    Floats<N> values = chunk.widen();
    for (int i = 0; i < N; ++i) values.at[i] = values.at[i] * inverse_rms * weights.at[i];
    return Chunk<T, N>::narrow(values);
  }
};

}  // namespace quantops::cuda
