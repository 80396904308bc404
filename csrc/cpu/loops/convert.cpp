#include "cpu/loops/convert.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include <cstring>

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

using StoredTypes = List<BF16, F16, F32, E4M3, E5M2, Int8, UInt8, E2M1>;

// Tensors made from raw buffers can have elements at any address.
template <class Type>
struct [[gnu::packed, gnu::may_alias]] Stored {
  std::conditional_t<Type::kBits == 32, uint32_t, std::conditional_t<Type::kBits == 16, uint16_t, uint8_t>>
      code;
};

#if defined(__AVX2__)
// The compiler vectorises the portable loops well, but knows neither F16C nor the saturating packs.
// These return how many values they converted.
template <class Type>
int64_t widen_by_hand(const char* from, int64_t count, float* values) {
  int64_t i = 0;
  if constexpr (std::is_same_v<Type, F16>) {
    for (; i + 8 <= count; i += 8) {
      const __m128i codes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + 2 * i));
      _mm256_storeu_ps(values + i, _mm256_cvtph_ps(codes));
    }
  }
  return i;
}

template <class Type>
QUANTOPS_INLINE __m256i encode_32_bytes(const float* values) {
  alignas(32) uint32_t codes[32];
  for (int i = 0; i < 32; ++i) codes[i] = Type::encode(values[i]);
  const auto* words = reinterpret_cast<const __m256i*>(codes);
  const __m256i bytes =
      _mm256_packus_epi16(_mm256_packus_epi32(words[0], words[1]), _mm256_packus_epi32(words[2], words[3]));
  return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

template <class Type>
int64_t narrow_by_hand(const float* values, int64_t count, char* to) {
  int64_t i = 0;
  if constexpr (std::is_same_v<Type, F16>) {
    for (; i + 8 <= count; i += 8) {
      const __m128i codes = _mm256_cvtps_ph(_mm256_loadu_ps(values + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + 2 * i), codes);
    }
  } else if constexpr (Type::kBits == 8) {
    for (; i + 32 <= count; i += 32) {
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + i), encode_32_bytes<Type>(values + i));
    }
  } else if constexpr (Type::kBits == 4) {
    for (; i + 32 <= count; i += 32) {
      const __m256i pairs =
          _mm256_maddubs_epi16(encode_32_bytes<Type>(values + i), _mm256_set1_epi16(0x1001));
      const __m128i bytes =
          _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i / 2), bytes);
    }
  }
  return i;
}
#else
template <class Type>
int64_t widen_by_hand(const char*, int64_t, float*) {
  return 0;
}

template <class Type>
int64_t narrow_by_hand(const float*, int64_t, char*) {
  return 0;
}
#endif

template <class Type>
void widen_as(const char* from, int64_t count, float* __restrict values) {
  const auto* stored = reinterpret_cast<const Stored<Type>*>(from);
  const int64_t done = widen_by_hand<Type>(from, count, values);
  if constexpr (Type::kBits == 4) {
    for (int64_t i = done / 2; i < count / 2; ++i) {
      values[2 * i] = Type::decode(stored[i].code & 15u);
      values[2 * i + 1] = Type::decode(uint32_t{stored[i].code} >> 4);
    }
  } else {
    for (int64_t i = done; i < count; ++i) values[i] = Type::decode(stored[i].code);
  }
}

template <class Type>
void narrow_as(const float* __restrict values, int64_t count, char* to) {
  auto* stored = reinterpret_cast<Stored<Type>*>(to);
  const int64_t done = narrow_by_hand<Type>(values, count, to);
  if constexpr (Type::kBits == 4) {
    for (int64_t i = done / 2; i < count / 2; ++i) {
      stored[i].code = Type::encode(values[2 * i]) | Type::encode(values[2 * i + 1]) << 4;
    }
    if (count % 2 != 0) stored[count / 2].code = Type::encode(values[count - 1]);
  } else {
    for (int64_t i = done; i < count; ++i) stored[i].code = Type::encode(values[i]);
  }
}

}  // namespace

void widen(DType type, const char* row, int64_t col, int64_t count, float* values) {
  const auto convert = [&]<class Type>(Type) { widen_as<Type>(row + byte_offset<Type>(col), count, values); };
  if (type == DType::kInt32) return convert(Int32{});
  select(StoredTypes{}, type, convert);
}

void narrow(DType type, const float* values, int64_t count, char* row, int64_t col) {
  select(StoredTypes{}, type,
         [&]<class Type>(Type) { narrow_as<Type>(values, count, row + byte_offset<Type>(col)); });
}

void round_to(DType type, float* values, int64_t count) {
  if (type == DType::kBF16) {
    for (int64_t i = 0; i < count; ++i) values[i] = BF16::decode(BF16::encode(values[i]));
  } else if (type == DType::kF16) {
    char codes[2 * kBlock];
    narrow_as<F16>(values, count, codes);
    widen_as<F16>(codes, count, values);
  }
}

void widen(const Broadcast& operand, int64_t row, int64_t col, int64_t count, float* values) {
  if (operand.is_per_column) return widen(operand.dtype, operand.rows.at(row), col, count, values);
  float value = 0;
  if (operand.is_present()) widen(operand.dtype, operand.rows.at(row), 0, 1, &value);
  for (int64_t i = 0; i < count; ++i) values[i] = value;
}

}  // namespace quantops::cpu::QUANTOPS_ISA
