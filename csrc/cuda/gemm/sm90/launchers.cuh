// The build instantiates `launch_if_in_part` in a file for each part.
#pragma once

#include "cuda/gemm/sm90/kernel.cuh"
#include "cuda/gemm/sm90/launchers.h"

namespace quantops::cuda::gemm::sm90 {

template <int TileM>
void launch_tile(const Launch& launch) {
  const Plan& plan = launch.plan;
  select(InputTypes{}, plan.kernel.dtype, [&]<class T>(T) {
    select(WeightFormats{}, plan.kernel.format, [&]<class Format>(Format) {
      if constexpr (StageLayout{TileM, Format::Element::kBits}.is_compiled())
        launch.stream.launch(plan.shape, wgmma_kernel<TileM, Dequantizer<T, Format>>, launch.maps,
                             plan.schedule, ScaleSource(launch.gemm, launch.strides),
                             Epilogue<T>(launch.gemm, PairScaling<T, Format>::kWeightFactor, launch.strides),
                             launch.partials);
    });
  });
}

template <int Index>
void launch_from(const Launch& launch) {
  if constexpr (Index < std::ssize(kTileMs)) {
    constexpr int kTileM = kTileMs[Index];
    kTileM == launch.plan.kernel.tile_m ? launch_tile<kTileM>(launch) : launch_from<Index + kParts>(launch);
  }
}

template <int Part>
void launch_if_in_part(const Launch& launch) {
  launch_from<Part>(launch);
}

}  // namespace quantops::cuda::gemm::sm90
