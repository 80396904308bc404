// The tiles of the wgmma kernel, and how a stage of its pipeline lies in shared memory.
#pragma once

#include "cuda/gemm/weight_formats.h"

namespace quantops::cuda::gemm::sm90 {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kConsumerThreads = 2 * kWarpgroupThreads,
                     kThreads = kConsumerThreads + kWarpgroupThreads;
// The producer warpgroup's first warp issues TMA, and the others load scales.
inline constexpr int kScaleThreads = 96;
inline constexpr int kFewestStages = 2;

// A CTA's tile of the output. Each consumer warpgroup has 64 of its rows of weights. Twice as many were no
// faster.
inline constexpr int kTileN = 128;
inline constexpr int kTileMs[] = {16, 32, 64, 96, 128, 160, 192, 256};

// Large tiles take every register, and move most to the consumers. Small ones leave room for the next kernel
// to start.
inline constexpr int kProducerRegisters = 56, kConsumerRegisters = 224;
constexpr bool uses_setmaxnreg(int tile_m) { return tile_m >= 128; }

// A K tile is 64 bytes of a row's codes. A stage holds one: x in boxes of 64 columns, then the codes, then a
// word for the scales of each 32 weights.
struct StageLayout {
  static constexpr int kCodeRowBytes = 64, kBoxK = 64, kWordK = 32;
  static constexpr int kBarrierBytes = 16;

  int tile_m, code_bits;

  // With eight-bit codes, the smallest tile is slower than the next.
  constexpr bool is_compiled() const { return code_bits == 4 || tile_m > kTileMs[0]; }
  // A load of scales queues behind every stage in flight, so more stages than these are slower.
  constexpr int most_stages() const { return code_bits == 8 ? 8 : tile_m <= 32 ? 5 : 4; }
  constexpr int tile_k() const { return 8 * kCodeRowBytes / code_bits; }
  constexpr int box_bytes() const { return tile_m * kBoxK * 2; }
  constexpr int words_per_row() const { return tile_k() / kWordK; }
  constexpr int codes() const { return tile_k() / kBoxK * box_bytes(); }
  constexpr int scales() const { return codes() + kTileN * kCodeRowBytes; }
  constexpr int bytes() const { return scales() + kTileN * words_per_row() * 4; }
};

}  // namespace quantops::cuda::gemm::sm90
