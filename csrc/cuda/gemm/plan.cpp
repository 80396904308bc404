#include "cuda/gemm/plan.h"

#include "quantops/info.h"

namespace quantops::cuda::gemm {
namespace {

// Up to this M, mma.sync is faster than wgmma.
int64_t largest_mma_m(const Gemm& gemm, GpuFacts gpu) {
  constexpr int64_t kLargeMatrix = 24 << 20, kFewRowsPerSm = 64;
  const bool gains_by_stream_k =
      gemm.n * gemm.k >= kLargeMatrix && gemm.n < kFewRowsPerSm * gpu.multiprocessors;
  return bits_of(gemm.weights.element) == 8 && gains_by_stream_k ? 8 : 16;
}

// Beyond this M, decoding the weights and calling cuBLAS is faster.
int64_t largest_wgmma_m(Format format) {
  return format == Format::kInt8 ? 1536 : format == Format::kFp8 ? 2048 : 4096;
}

}  // namespace

std::optional<Plan> make_plan(const Gemm& gemm, GpuFacts gpu, bool runs_sm90a) {
  const std::optional<Format> format = weight_format_of(gemm);
  if (!format) return std::nullopt;
  std::optional<sm80::Plan> by_mma = sm80::make_plan(gemm, *format, gpu);
  if (runs_sm90a && gemm.m <= largest_wgmma_m(*format) && (gemm.m > largest_mma_m(gemm, gpu) || !by_mma)) {
    if (std::optional<sm90::Plan> by_wgmma = sm90::make_plan(gemm, *format, gpu)) {
      (by_wgmma->reduction ? *by_wgmma->reduction : by_wgmma->shape).next_starts_early = early_launch();
      return by_wgmma;
    }
  }
  if (by_mma) by_mma->shape.next_starts_early = early_launch();
  return by_mma;
}

}  // namespace quantops::cuda::gemm
