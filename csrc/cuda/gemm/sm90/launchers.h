// The wgmma kernels are compiled in parts, side by side. Each part has some of the tiles.
#pragma once

#include <cuda.h>
#include <vector_types.h>

#include "cuda/gemm/sm90/launch.h"

namespace quantops::cuda::gemm::sm90 {

inline constexpr int kParts = QUANTOPS_WGMMA_PARTS;

struct TensorMaps {
  CUtensorMap x, codes;
};

struct Launch {
  const Gemm& gemm;
  const GroupedGemm::Strides& strides;
  const Plan& plan;
  const Stream& stream;
  const TensorMaps& maps;
  float4* partials;
};

// Does nothing if the plan's tile is in another part.
template <int Part>
void launch_if_in_part(const Launch& launch);

}  // namespace quantops::cuda::gemm::sm90
