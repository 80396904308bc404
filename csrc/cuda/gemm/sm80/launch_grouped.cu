// Instantiates the grouped mma.sync kernels.
#include "cuda/gemm/sm80/grouped_kernel.cuh"
#include "cuda/gemm/sm80/launch.h"

namespace quantops::cuda::gemm::sm80 {
namespace {

template <class Weights, int Index = 0>
auto* kernel_for(Tile tile) {
  constexpr Tile kTile = kGroupedTiles[Index].id;
  if constexpr (Index + 1 < std::ssize(kGroupedTiles)) {
    if (tile != kTile) return kernel_for<Weights, Index + 1>(tile);
  }
  return &grouped_mma_kernel<kTile, Weights>;
}

}  // namespace

void launch(const GroupedGemm& grouped, const SortedSlots& sorted, const Plan& plan, const Stream& stream) {
  const Gemm& gemm = grouped.gemm;
  const ExpertRouting routing = {gemm.x,
                                 grouped.expert_indices,
                                 static_cast<uint32_t>(grouped.experts),
                                 Divider32(static_cast<uint32_t>(grouped.slots_per_row)),
                                 grouped.strides,
                                 sorted};
  select(InputTypes{}, plan.kernel.dtype, [&]<class T>(T) {
    select(WeightFormats{}, plan.kernel.format, [&]<class Format>(Format) {
      using Weights = Dequantizer<T, Format>;
      stream.launch(plan.shape, kernel_for<Weights>(plan.kernel.tile), plan.schedule, routing, Weights(gemm),
                    Epilogue<T>(gemm, Weights::kWeightFactor, grouped.strides));
    });
  });
}

}  // namespace quantops::cuda::gemm::sm80
