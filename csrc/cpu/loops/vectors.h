// A register of floats, and moving one to and from stored values of any number type.
#pragma once

#if defined(__AVX2__)
// g++ 12 warns falsely about its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include <cstring>
#include <type_traits>

#include "cpu/loops/loops.h"

namespace quantops::cpu::QUANTOPS_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

// Lets the scalar formulas of include/quantops serve vectors: each of their steps becomes one instruction.
template <class Vector, class Function>
QUANTOPS_INLINE Vector from_lanes(Function of_lane) {
  std::remove_cvref_t<decltype(Vector{}[0])> lanes[kLanes];
#pragma GCC unroll 1  // unrolled early, the loop would stay scalar
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = of_lane(lane);
  return __builtin_bit_cast(Vector, lanes);
}

// Fused where the processor can, so only for results that may differ between instruction sets.
QUANTOPS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// How many lanes are in use: `kWhole`, or a smaller int.
inline constexpr std::integral_constant<int, kLanes> kWhole;

// Calls body(index, lanes) on each vector of `count` values.
template <class Body>
[[gnu::flatten]] void for_each_vector(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kWhole);
  if (i < count) body(i, static_cast<int>(count - i));
}

// Calls sink(index, lanes, compute(index, lanes)) on each vector. Taking them in pairs lets the processor
// overlap two long chains of arithmetic.
template <class Compute, class Sink>
[[gnu::flatten]] void map_vectors(int64_t count, Compute compute, Sink sink) {
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    const Floats first = compute(i, kWhole), second = compute(i + kLanes, kWhole);
    sink(i, kWhole, first);
    sink(i + kLanes, kWhole, second);
  }
  for_each_vector(count - i, [&](int64_t j, auto lanes) { sink(i + j, lanes, compute(i + j, lanes)); });
}

// The bytes of one vector's codes.
template <int Bits>
struct Packed {
  using Bytes [[gnu::vector_size(kLanes * Bits / 8)]] = uint8_t;
  Bytes bytes;
};

template <int Bits>
using Code = std::conditional_t<Bits == 16, uint16_t, uint8_t>;

template <int Bits>
QUANTOPS_INLINE Words unpack_codes(const Packed<Bits>& packed) {
  if constexpr (Bits == 32) {
    return __builtin_bit_cast(Words, packed);
  } else if constexpr (Bits == 4) {
    uint64_t nibbles = 0;
    std::memcpy(&nibbles, &packed, sizeof packed);
    const auto low = static_cast<uint32_t>(nibbles), high = static_cast<uint32_t>(nibbles >> 32);
    return from_lanes<Words>([=](int lane) { return (lane < 8 ? low : high) >> (lane & 7) * 4 & 15; });
  } else {
#if defined(__AVX512F__)
    if constexpr (Bits == 16)
      return Words(_mm512_cvtepu16_epi32(__builtin_bit_cast(__m256i, packed)));
    else
      return Words(_mm512_cvtepu8_epi32(__builtin_bit_cast(__m128i, packed)));
#elif defined(__AVX2__)
    if constexpr (Bits == 16)
      return Words(_mm256_cvtepu16_epi32(__builtin_bit_cast(__m128i, packed)));
    else
      return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(&packed)));
#else
    Code<Bits> codes __attribute__((vector_size(sizeof packed)));
    std::memcpy(&codes, &packed, sizeof packed);
    return __builtin_convertvector(codes, Words);
#endif
  }
}

template <int Bits>
QUANTOPS_INLINE Packed<Bits> pack_codes(Words codes) {
  Packed<Bits> packed;
  const auto take = [&](auto vector) { std::memcpy(&packed, &vector, sizeof packed); };
  if constexpr (Bits == 32) {
    take(codes);
  } else {
#if defined(__AVX512F__)
    const auto wide = __m512i(codes);
    if constexpr (Bits == 16) take(_mm512_cvtepi32_epi16(wide));
    if constexpr (Bits == 8) take(_mm512_cvtepi32_epi8(wide));
    if constexpr (Bits == 4) take(_mm512_cvtepi64_epi8(wide | _mm512_srli_epi64(wide, 28)));
#elif defined(__AVX2__)
    const auto wide = __m256i(codes);
    __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    if constexpr (Bits <= 8) halves = _mm_packus_epi16(halves, halves);
    if constexpr (Bits == 4) {
      halves = _mm_maddubs_epi16(halves, _mm_set1_epi16(0x1001));
      halves = _mm_packus_epi16(halves, halves);
    }
    take(halves);
#else
    if constexpr (Bits == 4) {
      for (int i = 0; i < kLanes / 2; ++i) packed.bytes[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    } else {
      using Narrow [[gnu::vector_size(sizeof packed)]] = Code<Bits>;
      take(__builtin_convertvector(codes, Narrow));
    }
#endif
  }
  return packed;
}

// The compiler does not find the float16 instructions by itself.
template <class Type>
QUANTOPS_INLINE Floats decode(const Packed<Type::kBits>& packed) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<Type, F16>) return _mm512_cvtph_ps(__builtin_bit_cast(__m256i, packed));
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<Type, F16>) return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, packed));
#endif
  const Words codes = unpack_codes(packed);
  return from_lanes<Floats>([&](int lane) { return Type::decode(codes[lane]); });
}

template <class Type>
QUANTOPS_INLINE Packed<Type::kBits> encode(Floats values) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<Type, F16>)
    return __builtin_bit_cast(Packed<16>, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<Type, F16>)
    return __builtin_bit_cast(Packed<16>, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#endif
  return pack_codes<Type::kBits>(from_lanes<Words>([&](int lane) { return Type::encode(values[lane]); }));
}

template <class Type>
QUANTOPS_INLINE Floats round_to(Floats values) {
  if constexpr (std::is_same_v<Type, F16>) return decode<F16>(encode<F16>(values));
  return from_lanes<Floats>([&](int lane) { return Type::decode(Type::encode(values[lane])); });
}

// At any address, which tensors made from raw buffers need. Unused lanes load as zeros.
template <class Type = F32, class Lanes>
QUANTOPS_INLINE Floats load(const void* from, Lanes lanes) {
  Packed<Type::kBits> packed = {};
  std::memcpy(&packed.bytes, from, ceil_div(lanes * Type::kBits, 8));
  return decode<Type>(packed);
}

// After an odd count of four-bit codes, the spare nibble is the next lane's: 0 if that came from `load`.
template <class Type = F32, class Lanes>
QUANTOPS_INLINE void save(void* to, Lanes lanes, Floats values) {
  const Packed<Type::kBits> packed = encode<Type>(values);
  std::memcpy(to, &packed.bytes, ceil_div(lanes * Type::kBits, 8));
}

// Part of a tensor's row. It fetches ahead, so that memory stays busy while a block is worked on.
template <class Type>
class Stream {
 public:
  // Four-bit elements start at an even `col`.
  Stream(char* row, int64_t col) : start_(row + byte_offset<Type>(col)) {}

  template <class Lanes>
  QUANTOPS_INLINE Floats read(int64_t i, Lanes lanes) const {
    return load<Type>(reach(i), lanes);
  }

  template <class Lanes>
  QUANTOPS_INLINE void write(int64_t i, Lanes lanes, Floats values) const {
    save<Type>(reach(i), lanes, values);
  }

 private:
  QUANTOPS_INLINE char* reach(int64_t i) const {
    char* address = start_ + byte_offset<Type>(i);
    __builtin_prefetch(
        reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) + byte_offset<Type>(kBlock)));
    return address;
  }

  char* start_;
};

}  // namespace quantops::cpu::QUANTOPS_ISA
