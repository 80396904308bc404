// Tries every tile and every way to split the last wave, and takes what a cost model expects to be fastest.
#include "cuda/gemm/sm90/plan.h"

#include <cmath>

#include "cuda/gemm/sm90/cost.h"
#include "cuda/runtime/spreading.h"

namespace quantops::cuda::gemm::sm90 {
namespace {

// Keeps the scheduler's products within 31 bits.
constexpr int64_t kMostSplitProduct = INT32_MAX;

bool suits_tma(const char* data, int64_t stride, int64_t rows, int64_t row_bytes) {
  return row_bytes % 16 == 0 && is_aligned(data, rows == 1 ? 0 : stride, 16) &&
         (rows == 1 || stride >= row_bytes);
}

bool has_readable_scales(const Gemm& gemm, Format format) {
  const ScaleView& scales = gemm.weights.scales;
  // NVFP4's are read two at a time.
  if (format == Format::kNvfp4 &&
      (scales.group_stride != 1 || !is_aligned(scales.rows.data, scales.rows.stride, 2)))
    return false;
  return at_least(scales.rows.stride, gemm.weights.zero_points.rows.stride) <= UINT32_MAX;
}

bool can_read_weights(const Gemm& gemm, Format format) {
  const Rows& codes = gemm.weights.codes;
  const int64_t row_bits = gemm.k * bits_of(gemm.weights.element);
  return row_bits % 8 == 0 && suits_tma(codes.data, codes.stride, gemm.n, row_bits / 8) &&
         has_readable_scales(gemm, format);
}

int stages_of(StageLayout layout, GpuFacts gpu) {
  if (!layout.is_compiled()) return 0;
  return at_most(gpu.shared_bytes / (layout.bytes() + StageLayout::kBarrierBytes), layout.most_stages());
}

std::optional<Candidate> fastest_candidate(const Gemm& gemm, GpuFacts gpu) {
  std::optional<Candidate> fastest;
  double least_time = 0;
  const auto consider = [&](const Candidate& candidate) {
    const double time = expected_time(gemm, candidate, gpu);
    if (!fastest || time < least_time) fastest = candidate, least_time = time;
  };
  for (const int tile_m : kTileMs) {
    const StageLayout layout = {tile_m, bits_of(gemm.weights.element)};
    const int stages = stages_of(layout, gpu);
    const int64_t tiles = ceil_div(gemm.m, tile_m) * ceil_div(gemm.n, kTileN),
                  last_wave = tiles % gpu.multiprocessors;
    if (stages < kFewestStages || tiles > INT32_MAX / 2) continue;
    consider({tile_m, stages, tiles, 0, 0});
    const int64_t units = last_wave * ceil_div(gemm.k, layout.tile_k());
    if (last_wave == 0 || units * gpu.multiprocessors > kMostSplitProduct) continue;
    // A whole number of CTAs for each tile makes the fewest partial sums, and all of them the shortest
    // shares.
    const int64_t most_ctas = at_most<int64_t>(units, gpu.multiprocessors);
    for (int64_t ctas = 2 * last_wave; ctas < most_ctas; ctas *= 2)
      consider({tile_m, stages, tiles - last_wave, last_wave, ctas});
    for (const int64_t ctas : {most_ctas / last_wave * last_wave, most_ctas})
      consider({tile_m, stages, tiles - last_wave, last_wave, ctas});
  }
  return fastest;
}

// The routing is not known here. Under a random one, an expert's slots scatter about their mean by its square
// root.
std::optional<Candidate> fastest_candidate(const GroupedGemm& grouped, GpuFacts gpu) {
  const Gemm& gemm = grouped.gemm;
  const double mean = at_least(static_cast<double>(gemm.m) / grouped.experts, 1.0);
  std::optional<Candidate> fastest;
  double least_time = 0;
  for (const int tile_m : kTileMs) {
    const StageLayout layout = {tile_m, bits_of(gemm.weights.element)};
    const int64_t most_tiles =
        (gemm.m / tile_m + at_most(gemm.m, grouped.experts)) * ceil_div(gemm.n, kTileN);
    if (stages_of(layout, gpu) < kFewestStages || most_tiles > INT32_MAX / 2) continue;
    double time = 0;
    for (const double deviation : {-1.5, -0.9, -0.5, -0.2, 0.2, 0.5, 0.9, 1.5})
      time += std::ceil(at_least(mean + deviation * std::sqrt(mean), 1.0) / tile_m) *
              whole_tile_time(layout, gemm.k);
    if (!fastest || time < least_time)
      fastest = {tile_m, stages_of(layout, gpu), most_tiles, 0, 0}, least_time = time;
  }
  return fastest;
}

std::optional<Plan> plan_with(const Gemm& gemm, Format format, const std::optional<Candidate>& chosen,
                              GpuFacts gpu) {
  if (!chosen) return std::nullopt;
  const int tile_m = chosen->tile_m;
  const StageLayout layout = {tile_m, bits_of(gemm.weights.element)};

  Schedule schedule = {};
  schedule.m = static_cast<uint32_t>(gemm.m);
  schedule.n = static_cast<uint32_t>(gemm.n);
  schedule.k = static_cast<uint32_t>(gemm.k);
  schedule.tile_m = tile_m;
  schedule.n_tiles = static_cast<uint32_t>(ceil_div(gemm.n, kTileN));
  schedule.m_tiles = static_cast<uint32_t>(ceil_div(gemm.m, tile_m));
  schedule.box_m = static_cast<uint32_t>(ceil_div(gemm.m, schedule.m_tiles));
  schedule.k_tiles = static_cast<uint32_t>(ceil_div(gemm.k, layout.tile_k()));
  schedule.ctas = static_cast<uint32_t>(
      at_most<int64_t>(at_least(chosen->whole_tiles, chosen->split_ctas), gpu.multiprocessors));
  schedule.whole_tiles = static_cast<uint32_t>(chosen->whole_tiles);
  schedule.split_ctas = static_cast<uint32_t>(at_least<int64_t>(chosen->split_ctas, 1));
  schedule.split_units = static_cast<uint32_t>(chosen->split_tiles * schedule.k_tiles);
  schedule.stages = chosen->stages;
  schedule.by_m_tiles = Divider32(schedule.m_tiles);
  schedule.by_n_tiles = Divider32(schedule.n_tiles);
  schedule.by_k_tiles = Divider32(schedule.k_tiles);
  schedule.by_split_ctas = Divider32(schedule.split_ctas);
  schedule.by_split_units = Divider32(at_least(schedule.split_units, 1u));

  const int shared_bytes = at_least(chosen->stages * (layout.bytes() + StageLayout::kBarrierBytes),
                                    shared_bytes_to_spread(schedule.ctas, gpu));
  Plan plan = {{tile_m, gemm.dtype, format}, schedule, {schedule.ctas, kThreads, 1, shared_bytes}};
  if (chosen->split_tiles == 0) return plan;
  plan.shape.next_starts_early = true;
  plan.reduction = LaunchShape{chosen->split_tiles * (tile_m / 8), kConsumerThreads};
  plan.scratch_bytes = (chosen->split_ctas + chosen->split_tiles - 1) * tile_m * kTileN * 4;
  return plan;
}

}  // namespace

std::optional<Plan> make_plan(const Gemm& gemm, Format format, GpuFacts gpu) {
  if (!suits_tma(gemm.x.data, gemm.x.stride, gemm.m, gemm.k * 2) || !can_read_weights(gemm, format))
    return std::nullopt;
  return plan_with(gemm, format, fastest_candidate(gemm, gpu), gpu);
}

std::optional<Plan> make_plan(const GroupedGemm& grouped, Format format, GpuFacts gpu) {
  const Gemm& gemm = grouped.gemm;
  const Rows& codes = gemm.weights.codes;
  const int64_t matrix_bytes = gemm.n * at_least(codes.stride, gemm.k * bits_of(gemm.weights.element) / 8);
  if (!can_read_weights(gemm, format) ||
      !suits_tma(codes.data, grouped.strides.codes, grouped.experts, round_up(matrix_bytes, 16)) ||
      (format == Format::kNvfp4 && grouped.strides.scales % 2 != 0))
    return std::nullopt;
  std::optional<Plan> plan = plan_with(gemm, format, fastest_candidate(grouped, gpu), gpu);
  if (plan) plan->schedule.box_m = at_most(plan->schedule.tile_m, plan->schedule.m);
  return plan;
}

}  // namespace quantops::cuda::gemm::sm90
