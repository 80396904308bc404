// Quantized weights as pairs of 16-bit values, read as checkpoints store them.
#pragma once

#include "cuda/plan/grids.h"
#include "cuda/primitives/async_copy.cuh"
#include "cuda/primitives/tensor_cores.cuh"
#include "quantops/jobs.h"

namespace quantops::cuda {

// An octet is eight adjacent values, as four pairs.
template <class T, class Format>
class Weights {
 public:
  using Value = T;
  using Element = typename Format::Element;
  static constexpr int kOctets = 16 / Element::kBits;  // in a piece

  // Otherwise a row of scales may start and end within a word.
  static constexpr bool kHasWholeWords = Format::Rule::kHasGlobalScale;

  struct Piece {
    Words<4> codes;
    uint32_t scales;
  };

  explicit Weights(const Job& job) : Weights(std::get<producers::Decode>(job.producer), job.cols) {}

  Weights(const producers::Decode& given, int64_t cols)
      : codes_(given.codes),
        scales_(given.scales.rows.data),
        scale_stride_(given.scales.rows.stride),
        scale_bytes_(static_cast<int>(given.scales.groups * bytes_of(given.scales.dtype))),
        by_tile_rows_(static_cast<uint32_t>(given.tiling.tile_rows)),
        by_group_pieces_(static_cast<uint32_t>(ceil_div(given.tiling.group_size(cols), 8 * kOctets))),
        has_float_scales_(given.scales.dtype == DType::kF32),
        global_scale_(given.global_scale) {}

  __device__ __forceinline__ const char* codes_of(uint32_t row) const { return codes_.at<Element>(row, 0); }

  __device__ __forceinline__ const char* scales_of(uint32_t row) const {
    return scales_ + (kIsFp4 ? row : by_tile_rows_.divide(row)) * scale_stride_;
  }

  // Where a piece's scales start within their row, and where that ends.
  __device__ __forceinline__ int scale_offset(uint32_t piece) const {
    if constexpr (kIsFp4) return kIsNvfp4 ? 2 * piece : piece;
    return by_group_pieces_.divide(piece) << (has_float_scales_ ? 2 : 0);
  }
  __device__ __forceinline__ int scale_bytes() const { return scale_bytes_; }

  __device__ __forceinline__ uint32_t read_scales(const char* shared) const {
    if constexpr (kIsNvfp4) return shared_at<uint16_t>(shared);
    return !kIsFp4 && has_float_scales_ ? shared_at<uint32_t>(shared) : shared_at<uint8_t>(shared);
  }

  __device__ __forceinline__ Words<4> decode(const Piece& piece, int octet) const {
    if constexpr (kIsFp4) {
      const uint32_t factors = pair_of<T>(fp4_factor(piece.scales, octet));
      Words<4> pairs;
      unrolled<4>([&](int i) {
        const uint32_t codes = Element::template unpack_pair<T>(piece.codes.at[octet], i);
        pairs.at[i] = multiply_pairs<T>(kIsNvfp4 ? codes : multiply_pairs<T>(codes, kLargestPowers), factors);
      });
      return pairs;
    } else {
      const float scale = has_float_scales_ ? from_bits(piece.scales) : E8M0::decode(piece.scales);
      Floats<8> values =
          Chunk<Element, 8>{{piece.codes.at[2 * octet], piece.codes.at[2 * octet + 1]}}.widen();
      for (float& value : values.at) value *= scale;
      return Chunk<T, 8>::narrow(values).words;
    }
  }

  __device__ __forceinline__ float global_scale(uint32_t row) const {
    return kIsNvfp4 ? global_scale_.at(row) : 1.0f;
  }

  // What a sum of a row's products still has to be multiplied by.
  static __device__ __forceinline__ float sum_factor(float global_scale) {
    if constexpr (!kIsNvfp4) return 1.0f;
    constexpr float kLowered = kNvfp4Raise * E2M1::kPairScaling<T>;
    return Nvfp4Rule::is_valid(global_scale) ? 1 / kLowered / global_scale : from_bits(kNanBits);
  }

 private:
  static constexpr bool kIsFp4 = Element::kBits == 4, kIsNvfp4 = Format::Rule::kHasGlobalScale;
  static constexpr bool kIsBF16 = T::kId == DType::kBF16;
  // The most that an E4M3 scale can be raised by within T. Its product with a code is then exact.
  static constexpr float kNvfp4Raise = kIsBF16 ? 0x1p118f : 0x1p7f;
  // An E8M0 scale has no such room, so codes are raised first: to their values, or in float16 to twice those.
  static constexpr uint32_t kLargestPowers = kIsBF16 ? 0x7E807E80 : 0x78007800;

  static __device__ __forceinline__ float fp4_factor(uint32_t scales, int octet) {
    if constexpr (!kIsNvfp4) return kIsBF16 ? E8M0::decode(scales) : E8M0::decode(scales) * 0.5f;
    float values[4];
    E4M3::unpack(scales, values);
    return values[octet / 2] * kNvfp4Raise;
  }

  DenseRows codes_;
  const char* scales_;
  int64_t scale_stride_;
  int scale_bytes_;
  Divider32 by_tile_rows_, by_group_pieces_;
  bool has_float_scales_;
  GlobalScale global_scale_;
};

}  // namespace quantops::cuda
