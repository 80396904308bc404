// The plain descriptions of work that the torch binding hands to a back end.
#pragma once

#include "quantops/activations.h"
#include "quantops/layouts.h"

namespace quantops {

enum class Producer : uint8_t {
  kLoad,
  kActivation,
  kGated,
  kGatedResidual,     // second + x * factor
  kRmsNorm,           // weights in `factor`
  kAddRmsNorm,        // the same of x + second, which is also written to `sum`
  kDequantize,        // x * scales
  kDequantizeStatic,  // (x - offset) * factor
};

// Values of `rows` by `cols`, rounded to `dtype`. Each producer reads the fields that it needs.
struct Source {
  Producer producer = Producer::kLoad;
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t cols = 0;
  Rows x;
  Rows second;
  Rows sum;
  Broadcast factor;
  Broadcast offset;
  RowMask mask;

  Activation activation = Activation::kSilu;
  bool has_limit = false;
  float limit = 0;
  float eps = 0;

  DType element = DType::kE4M3;
  ScaleView scales;
  Tiling tiling;
  GlobalScale global_scale;
};

// Codes with scales worked out from the values. A group may be empty, and then counts as zeros.
struct Quantization {
  Format format = Format::kFp8;
  ScaleOptions options;
  Tiling tiling;
  Rows codes;
  ScaleView scales;
  ScaleView offsets;
  ScalePadding padding;
  GlobalScale global_scale;
};

// A group that is longer than its row is the row.
QUANTOPS_INLINE int64_t group_size_of(const Source& source, const Quantization& job) {
  return clamp<int64_t>(job.tiling.tile_cols, 1, at_least<int64_t>(source.cols, 1));
}

// Codes with scales and offsets that the caller gives.
struct StaticQuantization {
  DType element = DType::kInt8;
  Rows codes;
  Broadcast scale;
  Broadcast offset;
};

// A source of E4M3 stands for its values times 6 / G under NVFP4, and for itself otherwise.
QUANTOPS_INLINE float e4m3_source_factor(GlobalScale global_scale, int64_t row) {
  return global_scale.values.data ? E2M1::kLargest / global_scale.at(row) : 1.0f;
}

}  // namespace quantops
