// Loads and stores of a few words, at any address and of any length.
#pragma once

#include <cstdint>

namespace quantops::cuda {

template <int Count>
struct Words {
  uint32_t at[Count];
};

template <int Count>
struct alignas(4 * Count) Vector : Words<Count> {};

template <int Bytes>
__device__ __forceinline__ bool is_aligned(const void* address) {
  return (static_cast<uint32_t>(reinterpret_cast<uintptr_t>(address)) & (Bytes - 1)) == 0;
}

template <class Value>
__device__ __forceinline__ Value& global_at(const char* address) {
  __builtin_assume(__isGlobal(address));
  return *reinterpret_cast<Value*>(const_cast<char*>(address));
}

template <class Value>
__device__ __forceinline__ Value shared_at(const char* address) {
  __builtin_assume(__isShared(address));
  return *reinterpret_cast<const Value*>(address);
}

// Keeps the compiler from working an address out again in every iteration of a loop.
__device__ __forceinline__ const char* kept_in_registers(const char* address) {
  asm volatile("" : "+l"(address));
  return address;
}

template <int Width, int Count>
__device__ __forceinline__ Words<Count> load_vectors(const char* address) {
  Words<Count> words;
  for (int i = 0; i < Count; i += Width) {
    const Vector<Width> vector = global_at<Vector<Width>>(address + 4 * i);
    for (int j = 0; j < Width; ++j) words.at[i + j] = vector.at[j];
  }
  return words;
}

template <int Width, int Count>
__device__ __forceinline__ void store_vectors(char* address, const Words<Count>& words) {
  for (int i = 0; i < Count; i += Width) {
    Vector<Width> vector;
    for (int j = 0; j < Width; ++j) vector.at[j] = words.at[i + j];
    global_at<Vector<Width>>(address + 4 * i) = vector;
  }
}

// A range that is shorter than its words: the aligned words within it, and single bytes at its ends.
// No load waits for another.
template <int Count>
__device__ __forceinline__ Words<Count> load_short(const char* address, int bytes) {
  const int skew = reinterpret_cast<uintptr_t>(address) & 3, end = skew + bytes;
  const char* base = address - skew;
  uint32_t aligned[Count + 1] = {}, first = 0, last = 0;
  for (int i = 0; i < Count; ++i) {
    if (4 * i >= skew && 4 * i + 4 <= end) aligned[i] = global_at<uint32_t>(base + 4 * i);
  }
  for (int i = 0; i < 3; ++i) {
    if (skew > 0 && i + 1 >= skew && i + 1 < end) first |= global_at<uint8_t>(base + i + 1) << 8 * (i + 1);
    if (const int at = (end & ~3) + i; at >= skew && at < end) last |= global_at<uint8_t>(base + at) << 8 * i;
  }
  aligned[0] |= first;
  for (int i = 0; i <= Count; ++i) aligned[i] |= i == end >> 2 ? last : 0;
  Words<Count> words;
  for (int i = 0; i < Count; ++i) words.at[i] = __funnelshift_r(aligned[i], aligned[i + 1], 8 * skew);
  return words;
}

template <int Count>
__device__ __forceinline__ void store_short(char* address, int bytes, const Words<Count>& words) {
  const int skew = reinterpret_cast<uintptr_t>(address) & 3, end = skew + bytes;
  char* base = address - skew;
  const uint32_t first = words.at[0] << 8 * skew;
  uint32_t last = 0;
  for (int i = 0; i <= Count; ++i) {
    const uint32_t word =
        __funnelshift_l(i > 0 ? words.at[(i + Count - 1) % Count] : 0, words.at[i % Count], 8 * skew);
    if (i < Count && 4 * i >= skew && 4 * i + 4 <= end) global_at<uint32_t>(base + 4 * i) = word;
    last = i == end >> 2 ? word : last;
  }
  for (int i = 0; i < 3; ++i) {
    if (skew > 0 && i + 1 >= skew && i + 1 < end) global_at<uint8_t>(base + i + 1) = first >> 8 * (i + 1);
    if (const int at = (end & ~3) + i; at >= skew && at < end) global_at<uint8_t>(base + at) = last >> 8 * i;
  }
}

// The rest is zero. Out of line, so that the common path stays short. It touches no byte outside the range.
template <int Count>
__device__ __noinline__ Words<Count> load_ragged(const char* address, int bytes) {
  if (bytes < 4 * Count) return load_short<Count>(address, bytes);
  Words<Count> words;
  const int skew = reinterpret_cast<uintptr_t>(address) & 3;
  const char* base = address - skew;
  uint32_t aligned[Count + 1] = {};
  if (skew == 0) aligned[0] = global_at<uint32_t>(base);
  for (int i = 1; i < Count; ++i) aligned[i] = global_at<uint32_t>(base + 4 * i);
  const uint32_t first_byte = skew & 1 ? global_at<uint8_t>(address) : 0;
  const uint32_t first_half = skew == 1 || skew == 2 ? global_at<uint16_t>(base + 2) : 0;
  const uint32_t last_half = skew & 2 ? global_at<uint16_t>(base + 4 * Count) : 0;
  const uint32_t last_byte = skew & 1 ? global_at<uint8_t>(address + 4 * Count - 1) : 0;
  aligned[0] |= first_byte << (8 * skew) | first_half << 16;
  aligned[Count] = last_half | last_byte << (8 * (skew & 2));
  for (int i = 0; i < Count; ++i) words.at[i] = __funnelshift_r(aligned[i], aligned[i + 1], 8 * skew);
  return words;
}

template <int Count>
__device__ __noinline__ void store_ragged(char* address, int bytes, Words<Count> words) {
  if (bytes < 4 * Count) return store_short(address, bytes, words);
  if constexpr (Count >= 4) {
    if (is_aligned<8>(address)) return store_vectors<2>(address, words);
  }
  const int skew = reinterpret_cast<uintptr_t>(address) & 3;
  char* base = address - skew;
  if (skew == 0) global_at<uint32_t>(base) = words.at[0];
  if (skew & 1) global_at<uint8_t>(address) = words.at[0];
  if (skew == 1 || skew == 2) global_at<uint16_t>(base + 2) = words.at[0] >> (16 - 8 * skew);
  for (int i = 1; i < Count; ++i) {
    global_at<uint32_t>(base + 4 * i) = __funnelshift_l(words.at[i - 1], words.at[i], 8 * skew);
  }
  if (skew & 2) global_at<uint16_t>(base + 4 * Count) = words.at[Count - 1] >> (32 - 8 * skew);
  if (skew & 1) global_at<uint8_t>(address + 4 * Count - 1) = words.at[Count - 1] >> 24;
}

// Aligned accesses are also either whole or empty.
template <bool IsAligned, int Count>
__device__ __forceinline__ Words<Count> load_words(const char* address, int bytes) {
  constexpr int kWidth = Count < 4 ? Count : 4;
  if constexpr (IsAligned) {
    return bytes > 0 ? load_vectors<kWidth, Count>(address) : Words<Count>{};
  } else {
    constexpr int kHalfWidth = Count < 2 ? Count : 2;
    if (bytes == 4 * Count && is_aligned<4 * kHalfWidth>(address))
      return load_vectors<kHalfWidth, Count>(address);
    return bytes > 0 ? load_ragged<Count>(address, bytes) : Words<Count>{};
  }
}

template <bool IsAligned, int Count>
__device__ __forceinline__ void store_words(char* address, int bytes, const Words<Count>& words) {
  constexpr int kWidth = Count < 4 ? Count : 4;
  if (IsAligned ? bytes > 0 : bytes == 4 * Count && is_aligned<4 * kWidth>(address))
    store_vectors<kWidth>(address, words);
  else if (!IsAligned && bytes > 0)
    store_ragged(address, bytes, words);
}

}  // namespace quantops::cuda
