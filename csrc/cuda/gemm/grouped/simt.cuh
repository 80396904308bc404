// The grouped GEMM for any dtype, alignment and group size. A warp makes one output at a time, without tensor
// cores.
#pragma once

#include "cuda/gemm/grouped/plan.h"
#include "cuda/primitives/chunk.cuh"

namespace quantops::cuda::gemm::grouped {

// `weights` are one expert's.
template <class Element>
__device__ __forceinline__ float weight_at(const QuantizedRows& weights, int64_t n, int64_t band, int64_t k,
                                           int64_t group, float global_scale) {
  const uint32_t byte = global_at<uint8_t>(weights.codes.at<Element>(n, k));
  const float code = Element::decode(Element::kBits == 4 ? byte >> k % 2 * 4 & 15 : byte);
  const char* scale = weights.scales.strided_at(band, group);
  if constexpr (Element::kId != DType::kUInt4) return code * weights.scales.load(scale, global_scale);
  const ScaleView& zero_points = weights.zero_points;
  const float offset = zero_points.is_present()
                           ? zero_point_offset(global_at<uint8_t>(zero_points.strided_at(band, group)))
                           : 0;
  return (code - offset) * weights.scales.load_float(scale);
}

template <class T>
__device__ __forceinline__ float output_of(const GroupedGemm& grouped, Divider64 by_group_size, int64_t slot,
                                           int64_t expert, int64_t n) {
  const Gemm gemm = grouped.of_expert(expert);
  const QuantizedRows& weights = gemm.weights;
  const int64_t row = slot / grouped.slots_per_row, band = n / weights.tiling.tile_rows;
  const float global_scale = weights.global_scale.at(n);

  // With an odd group size, a spare nibble can lie past the last group.
  const auto group_of = [&](int64_t k) {
    return at_most<int64_t>(by_group_size.divide(k), weights.scales.groups - 1);
  };

  float sum = 0;
  try_select(GroupElements{}, weights.element, [&]<class Element>(Element) {
    for (int64_t k = threadIdx.x; k < gemm.k; k += kWarpSize)
      sum = fmaf(load_row_value<List<T>>(T::kId, gemm.x.at<T>(row, k)),
                 weight_at<Element>(weights, n, band, k, group_of(k), global_scale), sum);
  });
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    sum += __shfl_xor_sync(kFullWarp, sum, distance);
  const Broadcast& bias = gemm.epilogue.bias;
  if (!bias.is_present()) return sum;
  return sum + load_row_value<FloatTypes>(bias.dtype, bias.rows.data + n * bytes_of(bias.dtype));
}

template <class T>
__global__ void __launch_bounds__(kSimtWarps* kWarpSize, 1)
    simt_kernel(NextKernel next, const __grid_constant__ GroupedGemm grouped, Divider64 by_group_size) {
  using Stored = std::conditional_t<T::kBits == 16, uint16_t, uint32_t>;
  const Gemm& gemm = grouped.gemm;
  wait_for_earlier_kernels(next);
  for (int64_t i = int64_t{blockIdx.x} * kSimtWarps + threadIdx.y; i < gemm.m * gemm.n;
       i += int64_t{gridDim.x} * kSimtWarps) {
    const int64_t slot = i / gemm.n, n = i % gemm.n, expert = grouped.expert_indices[slot];
    const float result =
        expert >= 0 && expert < grouped.experts ? output_of<T>(grouped, by_group_size, slot, expert, n) : 0;
    if (threadIdx.x == 0) global_at<Stored>(gemm.epilogue.output.at<T>(slot, n)) = encode_one<T>(result);
  }
}

}  // namespace quantops::cuda::gemm::grouped
