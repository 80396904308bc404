// Quantized weights as pairs of 16-bit values, read as checkpoints store them.
#pragma once

#include "cuda/gemm/pair_scaling.cuh"
#include "cuda/gemm/sm80/tiles.h"
#include "cuda/primitives/chunk.cuh"
#include "quantops/gemm.h"

namespace quantops::cuda::gemm::sm80 {

// A fragment is eight adjacent values, as four pairs.
template <class T, class Format>
class Dequantizer {
  static constexpr bool kIsFp4 = Format::Element::kId == DType::kE2M1,
                        kIsNvfp4 = Format::Rule::kHasGlobalScale;
  using Scaling = PairScaling<T, Format>;

 public:
  using Value = T;
  using Element = typename Format::Element;
  static constexpr int kFragments = 16 / Element::kBits;  // in a vector

  static constexpr bool kIsInt4 = Format::kId == quantops::Format::kInt4;
  static constexpr int kScaleAndZeroPointBytes = scale_and_zero_point_bytes(Format::kId);
  // Whether the scales of every K tile of a row start at the same place within a word.
  static constexpr bool kKTilesAreAlike = kIsFp4;
  // Whether each row of scales starts and ends on a word's boundary.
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
        scale_dtype_(given.scales.dtype),
        has_float_scales_(given.scales.dtype == DType::kF32),
        zero_points_(given.zero_points.rows.data),
        zero_point_stride_(given.zero_points.rows.stride),
        groups_(static_cast<int>(given.scales.groups)),
        is_plain_(given.tiling.group_size(k) == Format::kGroupSize && scale_dtype_ == T::kId &&
                  zero_points_ == nullptr) {}

  // INT4 as our quantizer makes it. In the copy, the compiler knows that, and leaves out the mainloop's
  // branches.
  __device__ __forceinline__ bool is_plain() const { return is_plain_; }
  __device__ __forceinline__ Dequantizer as_plain() const {
    Dequantizer plain = *this;
    plain.is_plain_ = true, plain.has_float_scales_ = false, plain.scale_dtype_ = T::kId,
    plain.zero_points_ = nullptr;
    return plain;
  }

  __device__ __forceinline__ Dequantizer of_expert(uint32_t expert,
                                                   const GroupedGemm::Strides& strides) const {
    Dequantizer moved = *this;
    moved.codes_.data += expert * strides.codes;
    moved.scales_ += expert * strides.scales;
    if (has_zero_points()) moved.zero_points_ += expert * strides.zero_points;
    return moved;
  }

  __device__ __forceinline__ const char* codes_of(uint32_t row) const { return codes_.at<Element>(row, 0); }

  __device__ __forceinline__ const char* scales_of(uint32_t row) const {
    return scales_ + (Element::kBits == 4 ? row : by_tile_rows_.divide(row)) * scale_stride_;
  }

  // Where a vector's scales start within their row, and where that ends.
  __device__ __forceinline__ int scale_offset(uint32_t vector) const {
    if constexpr (kIsFp4) return kIsNvfp4 ? 2 * vector : vector;
    return group_of(vector) << (has_float_scales_ ? 2 : kIsInt4 ? 1 : 0);
  }
  __device__ __forceinline__ int scale_bytes() const { return scale_bytes_; }

  __device__ __forceinline__ bool has_zero_points() const { return kIsInt4 && zero_points_ != nullptr; }
  __device__ __forceinline__ const char* zero_points_of(uint32_t row) const {
    return zero_points_ + row * zero_point_stride_;
  }
  __device__ __forceinline__ int group_of(uint32_t vector) const {
    return kIsInt4 && is_plain_ ? vector / kKTileVectors : by_group_vectors_.divide(vector);
  }
  __device__ __forceinline__ int groups() const { return groups_; }

  __device__ __forceinline__ uint32_t read_scales(const char* shared,
                                                  [[maybe_unused]] uint32_t zero_point) const {
    if constexpr (kIsInt4) {
      if (T::kId == DType::kF16 || scale_dtype_ == T::kId)
        return Scaling::template word<T>(shared_at<uint16_t>(shared), zero_point);
      return has_float_scales_ ? Scaling::template word<F32>(shared_at<uint32_t>(shared), zero_point)
                               : Scaling::template word<F16>(shared_at<uint16_t>(shared), zero_point);
    }
    if constexpr (kIsNvfp4) return Scaling::template word<E4M3>(shared_at<uint16_t>(shared), 0);
    if constexpr (kIsFp4) return Scaling::template word<E8M0>(shared_at<uint8_t>(shared), 0);
    return has_float_scales_ ? shared_at<uint32_t>(shared) : shared_at<uint8_t>(shared);
  }

  __device__ __forceinline__ Words<4> decode(const CodeVector& vector, int fragment) const {
    if constexpr (Element::kBits == 4) {
      const uint32_t codes = vector.codes.at[fragment];
      Words<4> pairs;
      unrolled<4>([&](int i) {
        if constexpr (kIsInt4)
          pairs.at[i] = Scaling::apply(codes, i, vector.scales);
        else
          pairs.at[i] = Scaling::apply(codes >> i / 2 * 16, i % 2, vector.scales, fragment / 2);
      });
      return pairs;
    } else {
      const float scale =
          (has_float_scales_ ? from_bits(vector.scales) : E8M0::decode(vector.scales)) * kWeightFactor;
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
  DType scale_dtype_;
  bool has_float_scales_;
  const char* zero_points_;
  int64_t zero_point_stride_;
  int groups_;
  bool is_plain_;
};

}  // namespace quantops::cuda::gemm::sm80
