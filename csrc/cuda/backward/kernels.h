// Which backward kernels there are, and the constants that they share with their planner. Plain C++.
#pragma once

#include "cuda/runtime/launch_shape.h"
#include "quantops/backward.h"

namespace quantops::cuda::backward {

inline constexpr int kChunkBytes = 16;

// In an aligned kernel every chunk is aligned, and either whole or empty.
struct ActivationKernel {
  DType dtype;
  UpLayout layout;
  bool is_aligned;
};

inline constexpr int kActivationThreads = 256;

// Left alone, the compiler takes more to share work between functions, and fewer loads are in flight.
constexpr int registers_for(UpLayout layout) { return layout == UpLayout::kNone ? 48 : 40; }

// The chunks of `x` that a thread loads before it uses one. Each comes with its gradient and its `up`.
constexpr int chunks_per_thread(UpLayout layout) { return layout == UpLayout::kApart ? 1 : 2; }

// The values of the gradient that go with a chunk of `x`.
constexpr int values_per_chunk(int bits, UpLayout layout) {
  return 8 * kChunkBytes / bits / (layout == UpLayout::kInterleaved ? 2 : 1);
}

// Numbers the chunks of all rows in one sequence.
struct ChunkGrid {
  int64_t per_row;
  Divider64 by_row;
};

struct NormKernel {
  DType dtype, sum_dtype;
  bool is_aligned;
  bool is_long;      // its rows are more than a block's registers hold
  bool may_add;      // a residual
  bool has_options;  // it can centre rows, and sum a bias's gradient

  constexpr bool is_compiled() const {
    const bool is_general = !is_aligned || is_long;
    return (sum_dtype == dtype || (sum_dtype == DType::kF32 && may_add)) &&
           (!is_general || (may_add && has_options));
  }

  // The most for a thread. The grid is one wave, so the planner has to know how many blocks fit.
  constexpr int registers() const { return may_add || has_options || dtype == DType::kF32 ? 128 : 96; }
};

// The values of a row that a thread holds at once.
inline constexpr int kShare = 16;
inline constexpr int kMostNormThreads = 512;

// The kernel that adds up partial sums gives each column this many threads, and a block a warp's width.
inline constexpr int kThreadsPerColumn = 32;

}  // namespace quantops::cuda::backward
