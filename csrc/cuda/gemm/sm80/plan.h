// The plan of the mma.sync kernel, which serves sm_80 and later.
#pragma once

#include "cuda/gemm/sm80/tiles.h"
#include "cuda/runtime/launch_shape.h"
#include "quantops/gpu_facts.h"

namespace quantops::cuda::gemm::sm80 {

struct Kernel {
  Tile tile;
  DType dtype;
  Format format;
};

// A CTA takes one M tile. threadIdx.y picks its warp tile along N, and the warps along x split K.
struct Schedule {
  uint32_t m, n;
  uint32_t k_vectors;   // of 16 bytes, in a row of codes
  uint32_t iterations;  // of the mainloop
  uint32_t m_tiles, tile_m;
  Divider32 by_m_tiles;
  uint32_t stage_bytes;
  uint32_t n_tiles;
  Divider32 by_n_tiles;
};

struct Plan {
  Kernel kernel;
  Schedule schedule;
  LaunchShape shape;
};

std::optional<Plan> make_plan(const Gemm& gemm, Format format, GpuFacts gpu);
// With CTAs for `m_tiles`, of which some may turn out to be empty.
std::optional<Plan> make_plan(const GroupedGemm& grouped, Format format, Tile tile, int64_t m_tiles,
                              GpuFacts gpu);

}  // namespace quantops::cuda::gemm::sm80
