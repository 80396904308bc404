#include "cuda/gemm/grouped/plan.h"

#include "quantops/info.h"

namespace quantops::cuda::gemm::grouped {
namespace {

// The smallest of mma.sync's tiles in which nearly every expert's slots fit.
std::optional<sm80::Tile> fitting_tile(const GroupedGemm& grouped) {
  for (const auto [id, slots_per_expert] : sm80::kGroupedTiles) {
    if (grouped.gemm.m <= at_least<int64_t>(slots_per_expert * grouped.experts, sm80::shape_of(id).m))
      return id;
  }
  return std::nullopt;
}

// With those that name no expert.
int64_t most_m_tiles(const GroupedGemm& grouped, int tile_m) {
  return at_most(grouped.gemm.m, grouped.gemm.m / tile_m + grouped.experts + 1);
}

Plan sorted(const GroupedGemm& grouped, const auto& multiplication, int tile_m) {
  // A multiprocessor scatters only one slot in each cycle.
  constexpr int64_t kMostCtas = 32;
  const int64_t ctas = at_most(ceil_div(grouped.gemm.m, kMostThreads), kMostCtas);
  const int counter_bytes = static_cast<int>(2 * (grouped.experts + 1) * sizeof(uint32_t));
  Plan plan = {multiplication, LaunchShape{ctas, kMostThreads, 1, counter_bytes, true}, {}, tile_m};
  plan.scratch.tiles = sizeof(SortedSlots::Totals);
  plan.scratch.slots = plan.scratch.tiles + most_m_tiles(grouped, tile_m) * sizeof(ExpertTile);
  plan.scratch.bytes = plan.scratch.slots + grouped.gemm.m * sizeof(uint32_t);
  return plan;
}

std::optional<Plan> by_mma(const GroupedGemm& grouped, Format format, sm80::Tile tile, GpuFacts gpu) {
  const int tile_m = sm80::shape_of(tile).m;
  const bool sorts = grouped.gemm.m > sm80::kMostUnsortedSlots;
  if (sorts && grouped.experts > kMostSortedExperts) return std::nullopt;
  const auto plan =
      sm80::make_plan(grouped, format, tile, sorts ? most_m_tiles(grouped, tile_m) : grouped.gemm.m, gpu);
  if (!plan) return std::nullopt;
  return sorts ? sorted(grouped, *plan, tile_m) : Plan{*plan};
}

std::optional<Plan> by_wgmma(const GroupedGemm& grouped, Format format, GpuFacts gpu) {
  const auto multiplication = sm90::make_plan(grouped, format, gpu);
  if (!multiplication || grouped.experts > kMostSortedExperts) return std::nullopt;
  Plan plan = sorted(grouped, *multiplication, multiplication->kernel.tile_m);
  plan.gather = {ceil_div(grouped.gemm.m, kGatherWarps), kWarpSize, kGatherWarps, 0, true};
  plan.scratch.x = round_up(plan.scratch.bytes, 128);
  plan.scratch.bytes = plan.scratch.x + grouped.gemm.m * grouped.gemm.k * bytes_of(grouped.gemm.dtype);
  return plan;
}

std::optional<Plan> on_tensor_cores(const GroupedGemm& grouped, GpuFacts gpu, bool runs_sm90a) {
  const std::optional<Format> format = weight_format_of(grouped.gemm);
  if (!format || grouped.experts > INT32_MAX) return std::nullopt;
  const std::optional<sm80::Tile> tile = fitting_tile(grouped);
  const std::optional<Plan> mma =
      by_mma(grouped, *format, tile.value_or(std::rbegin(sm80::kGroupedTiles)->id), gpu);
  if (!runs_sm90a || (mma && tile)) return mma;
  const std::optional<Plan> wgmma = by_wgmma(grouped, *format, gpu);
  return wgmma ? wgmma : mma;
}

}  // namespace

Plan make_plan(const GroupedGemm& grouped, GpuFacts gpu, bool runs_sm90a) {
  constexpr int64_t kSimtBlocksPerSm = 32;
  const int64_t simt_blocks =
      at_most(ceil_div(grouped.gemm.m * grouped.gemm.n, kSimtWarps), kSimtBlocksPerSm * gpu.multiprocessors);
  Plan plan = on_tensor_cores(grouped, gpu, runs_sm90a)
                  .value_or(Plan{SimtPlan{{simt_blocks, kWarpSize, kSimtWarps}}});
  std::visit([](auto& last) { last.shape.next_starts_early = early_launch(); }, plan.multiplication);
  return plan;
}

}  // namespace quantops::cuda::gemm::grouped
