// What the wgmma kernel's work is expected to take, in microseconds. The constants were fitted to a sweep
// over tiles and splits on Hopper, where the model is typically off by 5%.
#pragma once

#include "cuda/gemm/sm90/tiles.h"
#include "quantops/gpu_facts.h"

namespace quantops::cuda::gemm::sm90 {

// A way to share out a GEMM.
struct Candidate {
  int tile_m;
  int stages;
  int64_t whole_tiles, split_tiles, split_ctas;
};

// Dequantizing and the tensor cores overlap only in part, because both need the register file.
inline double k_tile_time(StageLayout layout) {
  const double wgmma_time = at_least(0.029 + 0.000174 * layout.tile_m, 0.000307 * layout.tile_m);
  return layout.tile_k() / 16 * (kTileN / 64) * wgmma_time * (layout.code_bits == 8 ? 1.26 : 1);
}

inline double whole_tile_time(StageLayout layout, int64_t k) {
  constexpr double kEpilogueRow = 0.011;
  return ceil_div(k, layout.tile_k()) * k_tile_time(layout) + kEpilogueRow * layout.tile_m;
}

inline double expected_time(const Gemm& gemm, const Candidate& candidate, GpuFacts gpu) {
  constexpr double kReductionLaunch = 3.0, kPartialRow = 0.00023, kSecondPartialRow = 0.0035,
                   kTermOfASum = 0.1;
  const auto [tile_m, stages, whole_tiles, split_tiles, split_ctas] = candidate;
  const StageLayout layout = {tile_m, bits_of(gemm.weights.element)};
  const double waves = ceil_div(whole_tiles, gpu.multiprocessors) * whole_tile_time(layout, gemm.k);
  if (split_tiles == 0) return waves;
  const double share =
      ceil_div(ceil_div(gemm.k, layout.tile_k()) * split_tiles, split_ctas) * k_tile_time(layout);
  // A share that crosses into a second tile makes a second partial sum.
  const double crossing =
      split_ctas % split_tiles == 0 ? 0 : (split_tiles * kPartialRow + kSecondPartialRow) * tile_m;
  return waves + share + crossing + kReductionLaunch +
         split_ctas * (tile_m * kPartialRow + kTermOfASum / split_tiles);
}

}  // namespace quantops::cuda::gemm::sm90
