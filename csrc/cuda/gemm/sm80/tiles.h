// The tiles of the mma.sync kernel, and which GEMMs take each.
#pragma once

#include "cuda/gemm/weight_formats.h"

namespace quantops::cuda::gemm::sm80 {

// Beyond this M, decoding the weights and calling cuBLAS is faster than this kernel.
inline constexpr int kLargestM = 128;
// Of the cp.async pipeline. All but one are in flight.
inline constexpr int kStages = 3;

// A K tile is four 16-byte vectors of a row's codes, which is 128 four-bit weights or 64 eight-bit ones.
inline constexpr int kKTileVectors = 4, kKTileCodeBytes = 16 * kKTileVectors, kKTileScaleBytes = 8;
// For each row and K tile: the scales, and for INT4 as much again for zero points.
constexpr int scale_and_zero_point_bytes(Format format) {
  return format == Format::kInt4 ? 2 * kKTileScaleBytes : kKTileScaleBytes;
}
// Floats after each row of a warp's accumulators in shared memory, so that its writes meet no bank twice.
inline constexpr int kAccumulatorPadding = 4;

enum class Tile : uint8_t { kM8N16, kM16N16, kM16N32, kM32N32, kM64N32, kGroupedM16N32, kGroupedM24N32 };

// One warp's share of the output.
struct WarpTile {
  Tile id;
  int m, n;
  int x_copies;  // that a thread starts without a loop
  int registers;
};

// In the order of Tile.
inline constexpr WarpTile kWarpTiles[] = {
    {.id = Tile::kM8N16, .m = 8, .n = 16, .x_copies = 4, .registers = 64},
    {.id = Tile::kM16N16, .m = 16, .n = 16, .x_copies = 4, .registers = 64},
    {.id = Tile::kM16N32, .m = 16, .n = 32, .x_copies = 8, .registers = 128},
    {.id = Tile::kM32N32, .m = 32, .n = 32, .x_copies = 4, .registers = 128},
    {.id = Tile::kM64N32, .m = 64, .n = 32, .x_copies = 5, .registers = 192},
    {.id = Tile::kGroupedM16N32, .m = 16, .n = 32, .x_copies = 2, .registers = 120},
    {.id = Tile::kGroupedM24N32, .m = 24, .n = 32, .x_copies = 3, .registers = 120},
};

constexpr WarpTile shape_of(Tile tile) { return kWarpTiles[static_cast<int>(tile)]; }

// A tile of the grouped kernel, and the mean number of slots up to which nearly every expert's fit in it.
struct GroupedTile {
  Tile id;
  int slots_per_expert;
};

inline constexpr GroupedTile kGroupedTiles[] = {
    {Tile::kM8N16, 5}, {Tile::kGroupedM16N32, 11}, {Tile::kGroupedM24N32, 18}};
// That kernel starts its shared memory with a list of rows.
inline constexpr int kRowListBytes = 512;
// Up to this many slots, each CTA looks through all the indices, and nothing is sorted. With more, the CTAs
// that find nothing to do cost more than a sort.
inline constexpr int kMostUnsortedSlots = 64;

enum class Codes : uint8_t { kAny, kFourBit, kNvfp4, kMxfp4 };

// A CTA is `warps_k` warps that split K, for each of `warps_n` warp tiles along N.
struct TileRule {
  int largest_m;
  Codes codes;
  int least_n_per_sm;
  Tile tile;
  int warps_k, warps_n;
  // Whether `warps_n` is only a limit, and the planner takes fewer to make all waves of CTAs equally full.
  bool evens_waves = false;

  constexpr bool takes(Format format) const {
    if (codes == Codes::kAny) return true;
    if (codes == Codes::kNvfp4) return format == Format::kNvfp4;
    if (codes == Codes::kMxfp4) return format == Format::kMxfp4;
    return spec_of(format).codes_per_byte() == 2;
  }
};

// The first rule that fits is taken. A small N needs more warps along K to fill the GPU, and with a large one
// warps share x instead. They were chosen by timing on an H100 80GB HBM3.
inline constexpr TileRule kTileRules[] = {
    // clang-format off
    // M  codes             N / SMs  tile          warps_k  warps_n
    {8,   Codes::kFourBit,  33,      Tile::kM8N16,  4,      1},
    {8,   Codes::kAny,      0,       Tile::kM8N16,  8,      1},
    {16,  Codes::kFourBit,  256,     Tile::kM16N32, 2,      2},
    {16,  Codes::kNvfp4,    128,     Tile::kM16N16, 2,      2},
    {16,  Codes::kNvfp4,    33,      Tile::kM16N16, 4,      1},
    {16,  Codes::kNvfp4,    0,       Tile::kM16N16, 8,      2},
    {16,  Codes::kMxfp4,    128,     Tile::kM16N32, 4,      1},
    {16,  Codes::kFourBit,  128,     Tile::kM16N32, 2,      2},
    {16,  Codes::kAny,      33,      Tile::kM16N32, 4,      1},
    {16,  Codes::kAny,      0,       Tile::kM16N32, 8,      1},
    {32,  Codes::kAny,      256,     Tile::kM32N32, 2,      2},
    {32,  Codes::kAny,      128,     Tile::kM32N32, 1,      2},
    {128, Codes::kAny,      128,     Tile::kM64N32, 1,      8, true},
    {128, Codes::kAny,      0,       Tile::kM32N32, 4,      4, true},
    // clang-format on
};

// Whether any GEMM reaches this tile with this format. Only those kernels are built.
constexpr bool is_compiled(Tile tile, Format format) {
  int settled_m = 0;  // up to this M, an earlier rule takes every N
  for (const TileRule& rule : kTileRules) {
    if (!rule.takes(format) || rule.largest_m <= settled_m) continue;
    if (rule.tile == tile) return true;
    if (rule.least_n_per_sm == 0) settled_m = rule.largest_m;
  }
  return false;
}

}  // namespace quantops::cuda::gemm::sm80
