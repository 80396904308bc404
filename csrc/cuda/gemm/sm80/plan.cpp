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

}  // namespace

std::optional<Plan> make_plan(const Gemm& gemm, Format format, GpuFacts gpu) {
  if (gpu.code_path < kOldestCodePath || gemm.m > kLargestM || !has_codes_in_vectors(gemm) ||
      !has_scales_in_words(gemm))
    return std::nullopt;
  const TileRule& rule = rule_for(gemm, format, gpu);
  const WarpTile tile = shape_of(rule.tile);
  const int bits = bits_of(gemm.weights.element);

  Schedule schedule = {};
  schedule.m = static_cast<uint32_t>(gemm.m);
  schedule.n = static_cast<uint32_t>(gemm.n);
  schedule.k_vectors = static_cast<uint32_t>(gemm.k * bits / 128);
  schedule.tile_m = rule.tile == Tile::kM8N16 ? schedule.m : tile.m;
  schedule.m_tiles = static_cast<uint32_t>(ceil_div(gemm.m, tile.m));
  schedule.by_m_tiles = Divider32(schedule.m_tiles);

  const int64_t k_tiles = ceil_div(schedule.k_vectors, kKTileVectors);
  int warps_k = static_cast<int>(at_most<int64_t>(rule.warps_k, k_tiles)), warps_n = rule.warps_n;
  // With a single warp along K, the CTAs of one M tile make a wave.
  const int64_t m_tiles_in_a_wave = rule.warps_k > 1 ? schedule.m_tiles : 1;
  if (rule.evens_waves) warps_n = with_even_waves(ceil_div(gemm.n, tile.n) * m_tiles_in_a_wave, warps_n, gpu);
  int shared_bytes = 0;
  for (;; (warps_k > 1 ? warps_k : warps_n) /= 2) {
    schedule.stage_bytes = warps_k * (warps_n * tile.n * (kKTileCodeBytes + side_bytes_of(format)) +
                                      schedule.tile_m * kKTileCodeBytes * 16 / bits);
    const int accumulator_bytes = warps_k * warps_n * tile.m * (tile.n + kAccumulatorPadding) * 4;
    shared_bytes = at_least<int>(kStages * schedule.stage_bytes, accumulator_bytes);
    if (shared_bytes <= gpu.shared_bytes) break;
    if (warps_k * warps_n == 1) return std::nullopt;
  }
  schedule.iterations = static_cast<uint32_t>(ceil_div(k_tiles, warps_k));

  const int64_t ctas = ceil_div(gemm.n, tile.n * warps_n) * schedule.m_tiles;
  shared_bytes = at_least(shared_bytes, shared_bytes_to_spread(ctas, gpu));
  return Plan{{rule.tile, gemm.dtype, format}, schedule, {ctas, kWarpSize * warps_k, warps_n, shared_bytes}};
}

}  // namespace quantops::cuda::gemm::sm80
