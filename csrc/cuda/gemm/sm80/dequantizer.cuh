// Quantized weights as pairs of 16-bit values, read as checkpoints store them.
#pragma once

#include "cuda/gemm/pair_scaling.cuh"
#include "cuda/primitives/chunk.cuh"
#include "quantops/gemm.h"

namespace quantops::cuda::gemm::sm80 {

// A fragment is eight adjacent values, as four pairs.
template <class T, class Format>
class Dequantizer {
  static constexpr bool kIsFp4 = Format::Element::kBits == 4, kIsNvfp4 = Format::Rule::kHasGlobalScale;
  using Scaling = PairScaling<T, Format>;

 public:
  using Value = T;
  using Element = typename Format::Element;
  static constexpr int kFragments = 16 / Element::kBits;  // in a vector

  // Otherwise a row of scales may start and end within a word.
  static constexpr bool kHasWholeWords = Format::Rule::kHasGlobalScale;

  static constexpr float kWeightFactor = Scaling::kWeightFactor;

  struct CodeVector {
    Words<4> codes;
    uint32_t scales;
  };

  explicit Dequantizer(const Gemm& gemm) : Dequantizer(gemm.weights, gemm.k) {}

  Dequantizer(const QuantizedRows& given, int64_t k)
      : codes_(given.codes),
        scales_(given.scales.rows.data),
        scale_stride_(given.scales.rows.stride),
        scale_bytes_(static_cast<int>(given.scales.groups * bytes_of(given.scales.dtype))),
        by_tile_rows_(static_cast<uint32_t>(given.tiling.tile_rows)),
        by_group_vectors_(static_cast<uint32_t>(ceil_div(given.tiling.group_size(k), 8 * kFragments))),
        has_float_scales_(given.scales.dtype == DType::kF32) {}

  __device__ __forceinline__ const char* codes_of(uint32_t row) const { return codes_.at<Element>(row, 0); }

  __device__ __forceinline__ const char* scales_of(uint32_t row) const {
    return scales_ + (kIsFp4 ? row : by_tile_rows_.divide(row)) * scale_stride_;
  }

  // Where a vector's scales start within their row, and where that ends.
  __device__ __forceinline__ int scale_offset(uint32_t vector) const {
    if constexpr (kIsFp4) return kIsNvfp4 ? 2 * vector : vector;
    return by_group_vectors_.divide(vector) << (has_float_scales_ ? 2 : 0);
  }
  __device__ __forceinline__ int scale_bytes() const { return scale_bytes_; }

  __device__ __forceinline__ uint32_t read_scales(const char* shared) const {
    if constexpr (kIsNvfp4) return shared_at<uint16_t>(shared);
    return !kIsFp4 && has_float_scales_ ? shared_at<uint32_t>(shared) : shared_at<uint8_t>(shared);
  }

  __device__ __forceinline__ Words<4> decode(const CodeVector& vector, int fragment) const {
    if constexpr (kIsFp4) {
      const uint32_t factors = ptx::cvt_x2<T>(Scaling::factor(vector.scales, fragment / 2));
      Words<4> pairs;
      unrolled<4>([&](int i) {
        pairs.at[i] = Scaling::apply(Element::template unpack_pair<T>(vector.codes.at[fragment], i), factors);
      });
      return pairs;
    } else {
      const float scale = has_float_scales_ ? from_bits(vector.scales) : E8M0::decode(vector.scales);
      Floats<8> values =
          Chunk<Element, 8>{{vector.codes.at[2 * fragment], vector.codes.at[2 * fragment + 1]}}.widen();
      for (float& value : values.at) value *= scale;
      return Chunk<T, 8>::narrow(values).words;
    }
  }

 private:
  DenseRows codes_;
  const char* scales_;
  int64_t scale_stride_;
  int scale_bytes_;
  Divider32 by_tile_rows_, by_group_vectors_;
  bool has_float_scales_;
};

}  // namespace quantops::cuda::gemm::sm80
