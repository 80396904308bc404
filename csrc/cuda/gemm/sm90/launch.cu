// Describes the operands to TMA, and launches a plan.
#include <atomic>
#include <climits>
#include <utility>

#include "cuda/gemm/pair_scaling.cuh"
#include "cuda/gemm/sm90/launchers.h"
#include "cuda/gemm/sm90/reduction.cuh"
#include "cuda/gemm/sm90/tensor_map.cuh"

namespace quantops::cuda::gemm::sm90 {
namespace {

__global__ void probe() {}

template <int... Parts>
void launch_mainloop(const Launch& launch, std::integer_sequence<int, Parts...>) {
  (launch_if_in_part<Parts>(launch), ...);
}

TensorMaps tensor_maps_of(const Gemm& gemm, int64_t experts, int64_t expert_stride, uint32_t box_m,
                          int device) {
  // They come from the driver, which needs a context in this thread.
  succeeded(cudaSetDevice(device));
  const Rows& codes = gemm.weights.codes;
  const int64_t code_bytes = gemm.k * bits_of(gemm.weights.element) / 8;
  return {tensor_map<uint16_t>({gemm.x.data, gemm.x.stride, gemm.m, gemm.k}, box_m, StageLayout::kBoxK),
          tensor_map<uint8_t>({codes.data, codes.stride, gemm.n, code_bytes, expert_stride, experts}, kTileN,
                              StageLayout::kCodeRowBytes)};
}

}  // namespace

bool is_runnable(GpuFacts gpu, int device) {
  if (gpu.code_path != 90) return false;
  enum Answer : char { kUnknown, kNo, kYes };
  static std::atomic<Answer> answers[INT8_MAX + 1];
  if (answers[device] == kUnknown) {
    cudaFuncAttributes attributes;
    answers[device] = succeeded(cudaFuncGetAttributes(&attributes, probe)) ? kYes : kNo;
  }
  return answers[device] == kYes;
}

void launch(const Gemm& gemm, const Plan& plan, const Stream& stream, Runtime& runtime) {
  const TensorMaps maps = tensor_maps_of(gemm, 1, 0, plan.schedule.box_m, runtime.device);
  auto* partials = static_cast<float4*>(plan.reduction ? runtime.scratch(plan.scratch_bytes) : nullptr);
  launch_mainloop({gemm, {}, plan, stream, maps, partials}, std::make_integer_sequence<int, kParts>{});
  if (!plan.reduction) return;
  select(InputTypes{}, plan.kernel.dtype, [&]<class T>(T) {
    select(WeightFormats{}, plan.kernel.format, [&]<class Format>(Format) {
      const Epilogue<T> epilogue(gemm, PairScaling<T, Format>::kWeightFactor);
      stream.launch(*plan.reduction, reduction_kernel<T>, plan.schedule, epilogue, partials);
    });
  });
}

void launch(const GroupedGemm& grouped, const SortedSlots& sorted, Plan plan, const Stream& stream,
            int device) {
  const TensorMaps maps =
      tensor_maps_of(grouped.gemm, grouped.experts, grouped.strides.codes, plan.schedule.box_m, device);
  plan.schedule.sorted = sorted;
  launch_mainloop({grouped.gemm, grouped.strides, plan, stream, maps, nullptr},
                  std::make_integer_sequence<int, kParts>{});
}

}  // namespace quantops::cuda::gemm::sm90
