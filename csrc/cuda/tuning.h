// Launch shapes and register limits. No value here changes a result.
// Chosen by comparing values on an H100 80GB HBM3, in bfloat16 at 1 to 16384 rows, apart from the masked
// steps, the narrow rows and the bytes that a row kernel fetches. A limit on size lies between sizes that
// were timed, and was not itself swept. Other GPUs use the same values.
#pragma once

#include <cstdint>

namespace quantops::cuda::tuning {

// Chunk kernels: threads in a block, and the same for grids that do not fill the GPU.
inline constexpr int kChunkThreads = 256;
inline constexpr int kFewChunkThreads = 128;
inline constexpr int kSmallGridThreads = 20480;
// Measured on an H200.
inline constexpr int kGatedQuantizerThreads = 128;
// Plain FP8 and INT8 in groups of 128 are fastest with about 40 warps on a multiprocessor.
inline constexpr int kUsualGroupThreads = 416;

// A grid's load is its threads for each multiprocessor. Between the first two loads a quantizer's grid is cut
// into two blocks for each. From there to the third, the gated residual holds back the next kernel.
inline constexpr int kEvenLoadFrom = 512;
inline constexpr int kEvenLoadUpTo = 1024;
inline constexpr int kLateStartUpTo = 1536;

// Column-major and swizzled byte scales: the rows that a warp stacks, and the fewest rows for which it does.
inline constexpr int kStackRows = 8;
inline constexpr int kFewestRowsToStack = 16;

// With rows to skip, a thread takes several chunks, so that fewer blocks start only to end.
inline constexpr int kMaskedSteps = 4;
inline constexpr int kMaskedStepsFromThreads = 524288;

// Registers for chunk kernels. Gated activations decode faster with six blocks on a multiprocessor than with
// eight. Left to itself, the compiler gives irregular kernels with wide inputs so few that they spill, and
// those with two inputs a few too many for full occupancy.
inline constexpr int kGatedRegisters = 40;
inline constexpr int kWideIrregularRegisters = 64;
inline constexpr int kPairedIrregularRegisters = 32;

// Row kernels: rows are spread over more threads up to this many in all, and this many in a row. A light row
// has one input and at most one scale.
inline constexpr int kSpreadRowThreads = 131072;
inline constexpr int kWidestSpreadRow = 512;
inline constexpr int kWidestSpreadLightRow = 256;
// Threads in a block of rows that need a warp at most.
inline constexpr int kNarrowRowThreads = 128;
// The most bytes that a thread loads before it computes any.
inline constexpr int kRowFetchBytes = 128;
inline constexpr int kIrregularRowFetchBytes = 96;

// Tile kernel: registers for regular 16-bit inputs. Fewer keep more tiles in flight.
inline constexpr int kTileRegisters = 48;

// Two-pass kernels: blocks for each multiprocessor.
inline constexpr int kSpanBlocksPerSm = 4;
inline constexpr int kColumnBlocksPerSm = 3;

// Column kernels: threads across a strip, and the tallest band that is done in one launch.
inline constexpr int kColumnLanes = 16;
inline constexpr int kOneLaunchColumnRows = 512;
// The steps that a measuring thread loads at once, in 16 bits, and the tallest band that lets the next kernel
// start early.
inline constexpr int kMeasuredColumnSteps = 2;
inline constexpr int kEarlyStartColumnRows = 128;

}  // namespace quantops::cuda::tuning
