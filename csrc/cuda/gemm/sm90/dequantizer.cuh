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
    if constexpr (Element::kBits == 8)
      return to_bits(Scale::decode(stored) * Scaling::kWeightFactor);
    else
      return Scaling::template word<Scale>(stored, zero_point);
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
      unrolled<4>([&](int i) {
        if constexpr (kIsInt4) {
          pairs.at[i] = Scaling::apply(codes.at[i], t, scale_word);
        } else {
          const uint32_t step = ptx::prmt(codes.at[i / 2 * 2], codes.at[i / 2 * 2 + 1], 0x40 + 0x11 * t);
          pairs.at[i] = Scaling::apply(step, i % 2, scale_word, i / 2);
        }
      });
    }
    return pairs;
  }
};

}  // namespace quantops::cuda::gemm::sm90
