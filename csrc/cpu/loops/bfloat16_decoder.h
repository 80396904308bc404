// Decodes a whole AVX-512 register of bfloat16 values at a time, which a GEMM on AMX needs to stay fed.
//
// Scales must be finite, and too small for a product to overflow.
#pragma once

#include "cpu/loops/vectors.h"

namespace quantops::cpu::QUANTOPS_ISA {

template <class Element>
class Bfloat16Decoder;

#if defined(__AVX512F__)

template <class Element, class Type>
inline constexpr bool kHasBfloat16Decoder = Type::kId == DType::kBF16 && Element::kId != DType::kE5M2;

// No value may be NaN.
QUANTOPS_INLINE __m512i round_to_bfloat16(Floats first, Floats second) {
  const auto rounded = [](Floats values) {
    const Words bits = Words(values);
    const __mmask16 is_odd = _mm512_test_epi32_mask(__m512i(bits), _mm512_set1_epi32(0x10000));
    return _mm512_mask_add_epi32(__m512i(bits + 0x7FFF), is_odd, __m512i(bits), _mm512_set1_epi32(0x8000));
  };
  const Words high_halves = from_lanes<Words>([](int lane) { return lane * 0x40004 + 0x30001; });
  return _mm512_permutex2var_epi16(rounded(first), __m512i(high_halves), rounded(second));
}

// Rounds the 16 values that a group can have, and looks its codes up among them.
template <class Element>
  requires(Element::kBits == 4)
class Bfloat16Decoder<Element> {
 public:
  // The two halves of a register can belong to two groups.
  void set_groups(float first_scale, float first_offset, float second_scale, float second_offset) {
    const auto values = [](float scale, float offset) {
      const Floats codes = from_lanes<Floats>([](int lane) { return Element::decode(lane); });
      return (Element::kId == DType::kUInt4 ? codes - offset : codes) * scale;
    };
    table_ = round_to_bfloat16(values(first_scale, first_offset), values(second_scale, second_offset));
  }

  __m512i decode(const char* codes) const {
    const Words bytes = Words(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes))));
    const Words halves = from_lanes<Words>([](int lane) { return lane < kLanes / 2 ? 0 : 0x100010; });
    return _mm512_permutexvar_epi16(__m512i(((bytes | bytes << 12) & 0xF000F) | halves), table_);
  }

  bool met_nan() const { return false; }

 private:
  __m512i table_ = {};
};

template <class Element>
  requires(Element::kBits == 8)
class Bfloat16Decoder<Element> {
 public:
  void set_groups(float first_scale, float, float second_scale, float) {
    scales_[0] = first_scale * kFactor, scales_[1] = second_scale * kFactor;
  }

  __m512i decode(const char* codes) {
    if constexpr (kIsInteger<Element>) {
      const auto widened = [](const char* from) {
        return Floats(_mm512_cvtepi32_ps(
            _mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)))));
      };
      return round_to_bfloat16(widened(codes) * scales_[0], widened(codes + kLanes) * scales_[1]);
    } else {
      const __m512i words = _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes)));
      const auto halves = __m512i(Words(_mm512_slli_epi16(words, 7)) & 0xBF80BF80);
      largest_ = _mm512_max_epu16(largest_, __m512i(Words(words) & 0x7F007F));
      return round_to_bfloat16(Floats(_mm512_cvtph_ps(_mm512_castsi512_si256(halves))) * scales_[0],
                               Floats(_mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1))) * scales_[1]);
    }
  }

  // If so, some values were wrong.
  bool met_nan() const { return _mm512_cmpeq_epi16_mask(largest_, _mm512_set1_epi16(E4M3::kNan)) != 0; }

 private:
  // E4M3's bits, moved into a float16, mean a value that is this much smaller.
  static constexpr float kFactor = kIsInteger<Element> ? 1 : 256;

  float scales_[2] = {};
  __m512i largest_ = {};
};

#else

template <class Element, class Type>
inline constexpr bool kHasBfloat16Decoder = false;

#endif

}  // namespace quantops::cpu::QUANTOPS_ISA
