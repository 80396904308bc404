// Stored codes as wgmma's A operand, in the order of K that x has.
//
// A scale warp turns the scales of each 32 weights into one word, in the form that the consumers multiply by.
// So they need not know the scales' dtype, strides or group size.
#pragma once

#include "cuda/gemm/pair_scaling.cuh"
#include "cuda/primitives/chunk.cuh"
#include "quantops/gemm.h"

namespace quantops::cuda::gemm::sm90 {

template <class T, class Format>
struct Dequantizer {
  using Value = T;
  using Element = typename Format::Element;
  using Scaling = PairScaling<T, Format>;
  using ScaleTypes = typename Scaling::ScaleTypes;
  static constexpr bool kIsNvfp4 = Format::kId == quantops::Format::kNvfp4;
  static constexpr bool kIsInt4 = Format::kId == quantops::Format::kInt4;
  // The steps of 16 weights in 16 bytes of codes.
  static constexpr int kVectorSteps = 8 / Element::kBits;
  // NVFP4's two scales for a word are loaded as if they were one of 16 bits.
  template <class Scale>
  using StoredScales =
      std::conditional_t<Scale::kBits == 32, uint32_t,
                         std::conditional_t<Scale::kBits == 16 || kIsNvfp4, uint16_t, uint8_t>>;

  template <class Scale>
  static __device__ __forceinline__ uint32_t scale_word(uint32_t stored, uint32_t zero_point) {
    if constexpr (Element::kBits == 8) {
      return to_bits(Scale::decode(stored) * Scaling::kWeightFactor);
    } else if constexpr (kIsInt4) {
      return Scaling::template word<Scale>(stored, zero_point);
    } else if constexpr (kIsNvfp4) {
      float scales[4];
      E4M3::unpack(stored, scales);
      return ptx::mul_x2<T>(T::pack(scales), ptx::cvt_x2<T>(Scaling::kRaise));
    } else {
      return ptx::cvt_x2<T>(Scaling::factor(stored, 0));
    }
  }

  // Lane 4g + t gets pairs t and t + 4 of each step of the 16 bytes of codes at `vector`.
  static __device__ __forceinline__ Words<2 * kVectorSteps> decode(const char* vector, uint32_t scale_word,
                                                                   uint32_t t) {
    Words<2 * kVectorSteps> pairs;
    if constexpr (Element::kBits == 8) {
      unrolled<2>([&](int i) {
        float values[4];
        Element::unpack(shared_at<uint16_t>(vector + 8 * i + 2 * t), values);
        for (float& value : values) value *= from_bits(scale_word);
        pairs.at[i] = T::pack(values);
      });
    } else {
      const Words<4> codes = shared_at<Vector<4>>(vector);
      const uint32_t factors[] = {ptx::mov_x2<false>(scale_word), ptx::mov_x2<true>(scale_word)};
      unrolled<4>([&](int i) {
        const uint32_t byte = __byte_perm(codes.at[i], 0, 0x4440 + t);
        if constexpr (kIsInt4)
          pairs.at[i] = Scaling::apply(byte * kBothHalves, scale_word);
        else
          pairs.at[i] = Scaling::apply(spread_fp4(byte), factors[i / 2]);
      });
    }
    return pairs;
  }

 private:
  // A byte times this has its second code in the upper half.
  static constexpr uint32_t kBothHalves = 1 + (1 << 12);

  // Moves a byte's two codes to where T has its sign and its lowest exponents, one in each half.
  // Multiplications do the shifts, because the unit for logic is the busier one.
  static __device__ __forceinline__ uint32_t spread_fp4(uint32_t byte) {
    constexpr int kShift = T::kId == DType::kBF16 ? 6 : 9;
    constexpr uint32_t kMagnitudes = 0x00070007 << kShift;
    const uint32_t magnitudes = byte * (kBothHalves << kShift), signs = byte * (kBothHalves << 12);
    return (magnitudes & kMagnitudes) | (signs & 0x80008000);
  }
};

}  // namespace quantops::cuda::gemm::sm90
