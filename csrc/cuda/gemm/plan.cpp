#include "cuda/gemm/plan.h"

#include <algorithm>

#include "quantops/info.h"

namespace quantops::cuda::gemm {
namespace {

// Kernels index in 32 bits.
constexpr int64_t kLargestSize = 1 << 30;

std::string name_of(const sm80::Kernel& kernel) {
  const sm80::WarpTile tile = sm80::shape_of(kernel.tile);
  return std::string("GEMM by mma.sync, ") + quantops::name_of(kernel.dtype) + ": " +
         spec_of(kernel.format).name + " weights, warp tile M" + std::to_string(tile.m) + " N" +
         std::to_string(tile.n);
}

}  // namespace

std::optional<Plan> make_plan(const Gemm& gemm, GpuFacts gpu) {
  const std::optional<Format> format = weight_format_of(gemm);
  if (!format || std::ranges::count(kInputTypes, gemm.dtype) == 0 ||
      std::max({gemm.m, gemm.n, gemm.k}) > kLargestSize)
    return std::nullopt;
  std::optional<Plan> plan = sm80::make_plan(gemm, *format, gpu);
  if (plan) plan->shape.next_starts_early = early_launch();
  return plan;
}

std::vector<std::string> describe(const Gemm& gemm, const Plan& plan) {
  using std::to_string;
  return {name_of(plan.kernel) + "; " + to_string(gemm.m) + " x " + to_string(gemm.n) + " x " +
          to_string(gemm.k) + plan.shape.describe()};
}

std::vector<std::string> kernel_names() {
  std::vector<std::string> names;
  for (const DType dtype : kInputTypes) {
    for (const FormatSpec& format : kWeightFormats) {
      for (const sm80::WarpTile& tile : sm80::kWarpTiles) {
        if (sm80::is_compiled(tile.id, format.id))
          names.push_back(name_of(sm80::Kernel{tile.id, dtype, format.id}));
      }
    }
  }
  return names;
}

}  // namespace quantops::cuda::gemm
