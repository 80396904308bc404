// The formats that the GEMM kernels dequantize.
#pragma once

#include <algorithm>
#include <optional>

#include "quantops/floats.h"
#include "quantops/grouped_gemm.h"

namespace quantops::cuda::gemm {

using WeightFormats = List<Fp8Format, Int8Format, Mxfp4Format, Nvfp4Format, Int4Format>;
using InputTypes = List<BF16, F16>;

inline constexpr auto kWeightFormats = specs_of(WeightFormats{});
inline constexpr DType kInputTypes[] = {DType::kBF16, DType::kF16};

// The format whose dequantizer reads these weights, if there is one. That of FP8 also reads MXFP8.
inline std::optional<Format> weight_format_of(const Gemm& gemm) {
  constexpr int64_t kLargestSize = 1 << 30;  // kernels index in 32 bits
  if (std::ranges::count(kInputTypes, gemm.dtype) == 0 || std::max({gemm.m, gemm.n, gemm.k}) > kLargestSize)
    return std::nullopt;
  const QuantizedRows& weights = gemm.weights;
  const int64_t group_size = weights.tiling.group_size(gemm.k);
  for (const FormatSpec& format : kWeightFormats) {
    if (format.element != weights.element) continue;
    // Float16 lacks the range for scales of other dtypes.
    if (format.has_value_typed_scales && gemm.dtype == DType::kF16 && weights.scales.dtype != gemm.dtype)
      continue;
    // Thirty-two adjacent weights have one scale, unless the format fixes a smaller group.
    if (format.has_any_group_size
            ? group_size % 32 == 0 || group_size == gemm.k
            : group_size == format.group_size && weights.scales.dtype == format.scale_dtype)
      return format.id;
  }
  return std::nullopt;
}

inline bool is_aligned(const char* data, int64_t offset, int64_t bytes) {
  return (reinterpret_cast<int64_t>(data) | offset) % bytes == 0;
}

}  // namespace quantops::cuda::gemm
