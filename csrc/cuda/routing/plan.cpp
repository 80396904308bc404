#include "cuda/routing/plan.h"

#include <algorithm>

#include "quantops/info.h"

namespace quantops::cuda::routing {
namespace {

using std::to_string;

constexpr PerLane kHeld[] = {PerLane::k4, PerLane::k8, PerLane::k16, PerLane::k32};

int most_experts(PerLane per_lane) { return static_cast<int>(per_lane) * kWarpSize; }

bool is_aligned(const Rows& rows) {
  return rows.is_dense() && (reinterpret_cast<int64_t>(rows.data) | rows.stride) % kChunkBytes == 0;
}

LaunchShape shape_for(int64_t threads) {
  return {.blocks = ceil_div(threads, kThreads), .threads_x = kThreads, .next_starts_early = early_launch()};
}

std::string name_of_top_k(PerLane per_lane) {
  return "top k of " + (per_lane == PerLane::kAny ? "any" : "up to " + to_string(most_experts(per_lane))) +
         " experts";
}

std::string name_of_combination(bool is_aligned, DType dtype) {
  return std::string("sum of experts, ") + (is_aligned ? "aligned " : "unaligned ") + name_of(dtype);
}

}  // namespace

TopKPlan make_plan(const TopK& top) {
  const auto* held =
      std::ranges::find_if(kHeld, [&](PerLane each) { return top.experts <= most_experts(each); });
  return {held == std::end(kHeld) ? PerLane::kAny : *held, shape_for(top.tokens * kWarpSize)};
}

CombinationPlan make_plan(const Combination& sum) {
  const int64_t bytes = sum.cols * bytes_of(sum.dtype), chunks = ceil_div(bytes, kChunkBytes);
  return {bytes % kChunkBytes == 0 && is_aligned(sum.x) && is_aligned(sum.output), chunks,
          shape_for(sum.tokens * chunks)};
}

std::string describe(const TopK& top, const TopKPlan& plan) {
  return name_of_top_k(plan.per_lane) + "; " + to_string(top.tokens) + " x " + to_string(top.experts) +
         plan.shape.describe();
}

std::string describe(const Combination& sum, const CombinationPlan& plan) {
  return name_of_combination(plan.is_aligned, sum.dtype) + "; " + to_string(sum.tokens) + " x " +
         to_string(sum.k) + " x " + to_string(sum.cols) + plan.shape.describe();
}

std::vector<std::string> kernel_names() {
  std::vector<std::string> names = {name_of_top_k(PerLane::kAny)};
  for (const PerLane per_lane : kHeld) names.push_back(name_of_top_k(per_lane));
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    for (const bool is_aligned : {true, false}) names.push_back(name_of_combination(is_aligned, dtype));
  }
  return names;
}

}  // namespace quantops::cuda::routing
