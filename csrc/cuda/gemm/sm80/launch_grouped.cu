// Instantiates the grouped mma.sync kernels.
#include "cuda/gemm/sm80/grouped_kernel.cuh"
#include "cuda/gemm/sm80/launch.h"

namespace quantops::cuda::gemm::sm80 {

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
      const auto kernel = plan.kernel.tile == kGroupedTiles[0]
                              ? grouped_mma_kernel<kGroupedTiles[0], Weights>
                              : grouped_mma_kernel<kGroupedTiles[1], Weights>;
      stream.launch(plan.shape, kernel, plan.schedule, routing, Weights(gemm),
                    Epilogue<T>(gemm, Weights::kWeightFactor, grouped.strides));
    });
  });
}

}  // namespace quantops::cuda::gemm::sm80
