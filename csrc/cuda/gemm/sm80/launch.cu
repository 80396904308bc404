// Instantiates the mma.sync kernels.
#include "cuda/gemm/sm80/kernel.cuh"
#include "cuda/gemm/sm80/launch.h"

namespace quantops::cuda::gemm::sm80 {
namespace {

template <class T, class Format, int Index = 0>
void launch_tile(const Gemm& gemm, const Plan& plan, const Stream& stream) {
  if constexpr (Index < std::ssize(kWarpTiles)) {
    constexpr Tile kTile = kWarpTiles[Index].id;
    using Weights = Dequantizer<T, Format>;
    if (kTile != plan.kernel.tile) return launch_tile<T, Format, Index + 1>(gemm, plan, stream);
    if constexpr (is_compiled(kTile, Format::kId))
      stream.launch(plan.shape, mma_kernel<kTile, Weights>, plan.schedule, gemm.x, Weights(gemm),
                    Epilogue<T>(gemm, Weights::kWeightFactor));
  }
}

}  // namespace

void launch(const Gemm& gemm, const Plan& plan, const Stream& stream) {
  select(InputTypes{}, plan.kernel.dtype, [&]<class T>(T) {
    select(WeightFormats{}, plan.kernel.format,
           [&]<class Format>(Format) { launch_tile<T, Format>(gemm, plan, stream); });
  });
}

}  // namespace quantops::cuda::gemm::sm80
