// Stored codes and scales, as the decoders and the GEMM read them.
#pragma once

#include "quantops/layouts.h"

namespace quantops {

// A value is its code times the scale of its tile.
struct QuantizedRows {
  Rows codes;
  DType element;
  ScaleView scales;
  Tiling tiling;
  GlobalScale global_scale;
};

}  // namespace quantops
