// The tiles of the wgmma kernel, and how a stage of its pipeline lies in shared memory.
#pragma once

#include "cuda/gemm/weight_formats.h"

namespace quantops::cuda::gemm::sm90 {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kConsumerThreads = 2 * kWarpgroupThreads,
                     kThreads = kConsumerThreads + kWarpgroupThreads;
// The rows of weights in one wgmma of each consumer warpgroup.
inline constexpr int kBlockN = 128;
// The producer warpgroup's other warp issues TMA. A pipeline has at least as many stages as these.
inline constexpr int kScaleWarps = 3;
inline constexpr int kMostStages = 12;

// One CTA's share of the output.
struct Tile {
  int m, n;

  constexpr int blocks() const { return n / kBlockN; }
  constexpr bool operator==(const Tile&) const = default;
};

inline constexpr Tile kTiles[] = {{16, 128}, {16, 256}, {32, 128},  {32, 256},  {64, 128},  {64, 256},
                                  {96, 128}, {96, 256}, {128, 128}, {128, 256}, {192, 128}, {256, 128}};

// A K tile is 64 bytes of a row's codes. A stage holds one: x in boxes of 64 columns, then the codes, then a
// word for the scales of each 32 weights.
struct StageLayout {
  static constexpr int kCodeRowBytes = 64, kBoxK = 64, kWordK = 32;
  static constexpr int kBarrierBytes = 16;

  Tile tile;
  int code_bits;

  constexpr int tile_k() const { return 8 * kCodeRowBytes / code_bits; }
  constexpr int box_bytes() const { return tile.m * kBoxK * 2; }
  constexpr int words_per_row() const { return tile_k() / kWordK; }
  constexpr int codes() const { return tile_k() / kBoxK * box_bytes(); }
  constexpr int scales() const { return codes() + tile.n * kCodeRowBytes; }
  constexpr int bytes() const { return scales() + tile.n * words_per_row() * 4; }
};

}  // namespace quantops::cuda::gemm::sm90
