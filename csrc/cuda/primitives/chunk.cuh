// A thread's share of a row: N adjacent values, packed in registers as they are in memory.
#pragma once

#include "cuda/primitives/memory.cuh"
#include "cuda/primitives/threads.cuh"
#include "quantops/floats.h"
#include "quantops/rows.h"

namespace quantops::cuda {

// Where a chunk lies. Values past `count` read as zero and are not written.
// In an aligned kernel every chunk is aligned, and either whole or empty.
template <bool IsAligned>
struct Place {
  static constexpr bool kIsAligned = IsAligned;
  int64_t row;
  int64_t col;
  int count;
  const char* side = nullptr;  // a scale or a gate, set by the producer's `locate`
};

template <int N, bool IsAligned>
__device__ __forceinline__ int count_within(int remaining) {
  return IsAligned ? (remaining > 0 ? N : 0) : clamp(remaining, 0, N);
}

template <int N>
__device__ __forceinline__ int count_before(int64_t end, int64_t col) {
  return static_cast<int>(clamp<int64_t>(end - col, 0, N));
}

// Calls body(j) for each j, known when compiling, so that the arrays that it indexes stay in registers.
template <int Count>
__device__ __forceinline__ void unrolled(auto body) {
#pragma unroll
  for (int j = 0; j < Count; ++j) body(j);
}

template <class Type>
concept IsRows = std::is_same_v<Type, Rows> || std::is_same_v<Type, DenseRows>;

template <int N>
struct Floats {
  float at[N];
};

template <class Type, int N>
struct Chunk {
  static constexpr int kWords = N / kPerWord<Type>;
  Words<kWords> words;

  static __device__ __forceinline__ int bytes(int count) {
    return Type::kBits == 4 ? (count + 1) >> 1 : count * (Type::kBits / 8);
  }

  template <bool IsAligned>
  static __device__ __forceinline__ Chunk load(const char* address, Place<IsAligned> place) {
    return {load_words<IsAligned, kWords>(address, bytes(place.count))};
  }

  static __device__ __forceinline__ Chunk load(const IsRows auto& rows, auto place) {
    return load(rows.template at<Type>(place.row, place.col), place);
  }

  template <bool IsAligned>
  __device__ __forceinline__ void store(const IsRows auto& rows, Place<IsAligned> place) const {
    store_words<IsAligned>(rows.template at<Type>(place.row, place.col), bytes(place.count), words);
  }

  __device__ __forceinline__ uint32_t code(int i) const {
    return words.at[i / kPerWord<Type>] >> (i % kPerWord<Type> * Type::kBits) & ~0u >> (32 - Type::kBits);
  }

  // Into a place that holds zero.
  __device__ __forceinline__ void set_code(int i, uint32_t value) {
    words.at[i / kPerWord<Type>] |= value << (i % kPerWord<Type> * Type::kBits);
  }

  __device__ __forceinline__ Chunk zero_unless(bool is_kept) const {
    Chunk chunk;
    for (int i = 0; i < kWords; ++i) chunk.words.at[i] = is_kept ? words.at[i] : 0;
    return chunk;
  }

  static __device__ __forceinline__ Chunk narrow(const Floats<N>& values) {
    Chunk chunk;
    for (int i = 0; i < kWords; ++i) chunk.words.at[i] = Type::pack(values.at + i * kPerWord<Type>);
    return chunk;
  }

  __device__ __forceinline__ Floats<N> widen() const {
    Floats<N> values;
    for (int i = 0; i < kWords; ++i) Type::unpack(words.at[i], values.at + i * kPerWord<Type>);
    return values;
  }
};

// The commonest first, since they are tried in order.
using ScaleTypes = List<F32, BF16, F16>;

template <class Types>
__device__ __forceinline__ float load_row_value(DType dtype, const char* address) {
  float value = 0;
  try_select(Types{}, dtype, [&]<class Type>(Type) {
    if constexpr (Type::kBits == 32)
      value = Type::decode(global_at<uint32_t>(address));
    else if constexpr (Type::kBits == 16)
      value = decode_one<Type>(global_at<uint16_t>(address));
    else
      value = Type::decode(global_at<uint8_t>(address));
  });
  return value;
}

template <class Types, int N, class Place>
__device__ __forceinline__ Floats<N> load_columns(DType dtype, const char* row, Place place) {
  Floats<N> values = {};
  try_select(Types{}, dtype, [&]<class Type>(Type) {
    values = Chunk<Type, N>::load(row + byte_offset<Type>(place.col), place).widen();
  });
  return values;
}

// `Types` are the dtypes that the operand may have, and `row` is where its row starts.
template <class Types, int N>
__device__ __forceinline__ Floats<N> load_broadcast(const Broadcast& operand, const char* row, auto place) {
  if (operand.is_per_column) return load_columns<Types, N>(operand.dtype, row, place);
  const float value = operand.is_present() ? load_row_value<Types>(operand.dtype, row) : 0.0f;
  Floats<N> values;
  for (float& each : values.at) each = value;
  return values;
}

}  // namespace quantops::cuda
