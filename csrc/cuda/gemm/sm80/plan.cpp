#include "cuda/gemm/sm80/plan.h"

#include <algorithm>

#include "cuda/runtime/spreading.h"

namespace quantops::cuda::gemm::sm80 {
namespace {

constexpr int kOldestCodePath = 80;

bool has_codes_in_vectors(const Gemm& gemm) {
  const QuantizedRows& weights = gemm.weights;
  return is_aligned(weights.codes.data, weights.codes.stride, 16) &&
         gemm.k * bits_of(weights.element) % 128 == 0;
}

// Scales and zero points are copied in aligned words, none of which may reach outside the tensor. Two words
// have to hold those of a K tile.
bool fits_words(const ScaleView& scales, const Gemm& gemm) {
  const int64_t size = bytes_of(scales.dtype), last_band = (gemm.n - 1) / gemm.weights.tiling.tile_rows;
  if (scales.groups > 1 && scales.group_stride != size) return false;
  const bool has_four = gemm.weights.element == DType::kUInt4 &&
                        gemm.weights.tiling.group_size(gemm.k) == 32 && scales.groups > 2;
  if (has_four && size == 4) return false;
  const bool needs_aligned_rows = scales.dtype == DType::kE4M3 || (has_four && size == 2);
  return is_aligned(scales.rows.data, last_band * scales.rows.stride + scales.groups * size, 4) &&
         (!needs_aligned_rows || scales.rows.stride % 4 == 0);
}

bool has_scales_in_words(const Gemm& gemm) {
  const QuantizedRows& weights = gemm.weights;
  return fits_words(weights.scales, gemm) &&
         (!weights.zero_points.is_present() || fits_words(weights.zero_points, gemm));
}

const TileRule& rule_for(const Gemm& gemm, Format format, GpuFacts gpu) {
  return *std::ranges::find_if(kTileRules, [&](const TileRule& rule) {
    return gemm.m <= rule.largest_m && rule.takes(format) &&
           gemm.n / gpu.multiprocessors >= rule.least_n_per_sm;
  });
}

// The fewest warp tiles for a CTA, which has a multiprocessor to itself, that take no more waves than `most`.
int with_even_waves(int64_t warp_tiles, int most, GpuFacts gpu) {
  const int64_t per_sm = ceil_div(warp_tiles, gpu.multiprocessors), waves = ceil_div(per_sm, most);
  return static_cast<int>(ceil_div(per_sm, waves));
}

bool can_read(const Gemm& gemm, GpuFacts gpu) {
  return gpu.code_path >= kOldestCodePath && has_codes_in_vectors(gemm) && has_scales_in_words(gemm);
}

int64_t k_tiles_of(const Gemm& gemm) {
  return ceil_div(gemm.k * bits_of(gemm.weights.element) / 8, kKTileCodeBytes);
}

struct Cta {
  Tile tile;
  int tile_m;  // the rows of x that a stage has room for
  int warps_k, warps_n;
  int other_shared_bytes = 0;
};

// Shrinks the CTA until it fits.
std::optional<Plan> plan_with(const Gemm& gemm, Format format, Cta cta, int64_t m_tiles, GpuFacts gpu) {
  const WarpTile tile = shape_of(cta.tile);
  const int bits = bits_of(gemm.weights.element);
  int warps_k = static_cast<int>(at_most<int64_t>(cta.warps_k, k_tiles_of(gemm))), warps_n = cta.warps_n;
  Schedule schedule = {};
  int shared_bytes = 0;
  for (;; (warps_k > 1 ? warps_k : warps_n) /= 2) {
    schedule.stage_bytes =
        warps_k * (warps_n * tile.n * (kKTileCodeBytes + scale_and_zero_point_bytes(format)) +
                   cta.tile_m * kKTileCodeBytes * 16 / bits);
    const int accumulator_bytes = warps_k * warps_n * tile.m * (tile.n + kAccumulatorPadding) * 4;
    shared_bytes = cta.other_shared_bytes + at_least<int>(kStages * schedule.stage_bytes, accumulator_bytes);
    if (shared_bytes <= gpu.shared_bytes) break;
    if (warps_k * warps_n == 1) return std::nullopt;
  }
  schedule.m = static_cast<uint32_t>(gemm.m);
  schedule.n = static_cast<uint32_t>(gemm.n);
  schedule.k_vectors = static_cast<uint32_t>(gemm.k * bits / 128);
  schedule.iterations = static_cast<uint32_t>(ceil_div(k_tiles_of(gemm), warps_k));
  schedule.tile_m = cta.tile_m;
  schedule.m_tiles = static_cast<uint32_t>(m_tiles);
  schedule.n_tiles = static_cast<uint32_t>(ceil_div(gemm.n, tile.n * warps_n));
  schedule.by_m_tiles = Divider32(schedule.m_tiles);
  schedule.by_n_tiles = Divider32(schedule.n_tiles);

  const int64_t ctas = m_tiles * schedule.n_tiles;
  if (ctas > INT32_MAX) return std::nullopt;
  shared_bytes = at_least(shared_bytes, shared_bytes_to_spread(ctas, gpu));
  return Plan{{cta.tile, gemm.dtype, format}, schedule, {ctas, kWarpSize * warps_k, warps_n, shared_bytes}};
}

// Each warp along K costs a prologue, so there are only enough to fill the GPU. The smallest tile's is cheap,
// so it cuts a long K further: among several waves, a last one that is not full costs little.
Cta cta_for(const GroupedGemm& grouped, Tile id, GpuFacts gpu) {
  constexpr int kWarpsToFillSm = 11, kWarpsForSeveralWaves = 112, kFewestIterations = 8;
  constexpr int kMostWarps = 8, kMostWarpsN = 4;
  const Gemm& gemm = grouped.gemm;
  const WarpTile tile = shape_of(id);
  const bool is_smallest = id == Tile::kM8N16;
  const int64_t k_tiles = k_tiles_of(gemm),
                busy_tiles = at_least(at_most(gemm.m, grouped.experts), gemm.m / tile.m);
  const auto splits_for = [&](int64_t warps_per_sm) {
    return ceil_div(warps_per_sm * gpu.multiprocessors, busy_tiles * ceil_div(gemm.n, tile.n));
  };
  int64_t splits = at_most<int64_t>(splits_for(kWarpsToFillSm), kMostWarps);
  if (is_smallest)
    splits = at_least(splits, std::min<int64_t>({splits_for(kWarpsForSeveralWaves),
                                                 k_tiles / kFewestIterations, kMostWarps / 2}));
  // They get equal shares.
  const int warps_k = static_cast<int>(ceil_div(k_tiles, ceil_div(k_tiles, splits)));
  const int warps_n = at_most(kMostWarps / warps_k, is_smallest && warps_k > 1 ? 2 : kMostWarpsN);
  const int tile_m = is_smallest ? static_cast<int>(at_most<int64_t>(gemm.m, tile.m)) : tile.m;
  return {id, tile_m, warps_k, warps_n, kRowListBytes};
}

}  // namespace

std::optional<Plan> make_plan(const Gemm& gemm, Format format, GpuFacts gpu) {
  if (gemm.m > kLargestM || !can_read(gemm, gpu)) return std::nullopt;
  const TileRule& rule = rule_for(gemm, format, gpu);
  const WarpTile tile = shape_of(rule.tile);
  const int64_t m_tiles = ceil_div(gemm.m, tile.m);
  Cta cta = {rule.tile, rule.tile == Tile::kM8N16 ? static_cast<int>(gemm.m) : tile.m, rule.warps_k,
             rule.warps_n};
  // With a single warp along K, the CTAs of one M tile make a wave.
  if (rule.evens_waves)
    cta.warps_n =
        with_even_waves(ceil_div(gemm.n, tile.n) * (rule.warps_k > 1 ? m_tiles : 1), rule.warps_n, gpu);
  return plan_with(gemm, format, cta, m_tiles, gpu);
}

std::optional<Plan> make_plan(const GroupedGemm& grouped, Format format, Tile id, int64_t m_tiles,
                              GpuFacts gpu) {
  const Gemm& gemm = grouped.gemm;
  const GroupedGemm::Strides& strides = grouped.strides;
  if (!can_read(gemm, gpu) || strides.codes % 16 != 0 || (strides.scales | strides.zero_points) % 4 != 0)
    return std::nullopt;
  return plan_with(gemm, format, cta_for(grouped, id, gpu), m_tiles, gpu);
}

}  // namespace quantops::cuda::gemm::sm80
