// Stored codes and scales, as the decoders and the GEMM read them.
#pragma once

#include "quantops/layouts.h"

namespace quantops {

// A value is its code, less any zero point, times the scale of its tile.
//
// Only INT4 can have zero points, or scales of bfloat16 or float16. Its tiles are one row high, and its
// scales and zero points are strided.
struct QuantizedRows {
  Rows codes;
  DType element;
  ScaleView scales;
  Tiling tiling;
  GlobalScale global_scale;
  ScaleView zero_points = {};  // bytes, of which the low four bits count; absent where they are all 8
};

// What to subtract from the value of a `UInt4` code under this zero point.
QUANTOPS_INLINE float zero_point_offset(uint32_t zero_point) { return UInt4::decode(zero_point & 15); }

}  // namespace quantops
