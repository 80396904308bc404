// Launch shapes. No value here changes a result.
// Chosen by sweeping each on an H100 80GB HBM3, in bfloat16 at 1 to 16384 rows, apart from the masked steps
// and the narrow rows, which were not swept. Other GPUs use the same values.
#pragma once

#include <cstdint>

namespace quantops::cuda::tuning {

// Chunk kernels: threads in a block, and the same for grids that do not fill the GPU. Gated quantizers take
// the smaller block too, which was measured on an H200.
inline constexpr int kChunkThreads = 256;
inline constexpr int kFewChunkThreads = 128;
inline constexpr int kSmallGridThreads = 32768;

// With rows to skip, a thread takes several chunks, so that fewer blocks start only to end.
inline constexpr int kMaskedSteps = 4;
inline constexpr int kMaskedStepsFromThreads = 524288;

// Row kernels: up to this many threads in all, rows are spread over more threads with fewer chunks each.
inline constexpr int kSpreadRowThreads = 65536;
inline constexpr int kNarrowRowThreads = 128;

// Two-pass kernels: blocks for each multiprocessor.
inline constexpr int kSpanBlocksPerSm = 8;
inline constexpr int kColumnBlocksPerSm = 3;

// Column kernels: threads across a strip, and the tallest band that is done in one launch.
inline constexpr int kColumnLanes = 16;
inline constexpr int kOneLaunchColumnRows = 512;

}  // namespace quantops::cuda::tuning
