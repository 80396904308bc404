// The planner's limits. No value here changes a result. Those that kernels are compiled with are in kernel.h,
// grids.h and the shapes.
//
// Chosen by comparing values on an H100 80GB HBM3, in bfloat16 at 1 to 16384 rows, apart from the masked
// steps and the narrow rows. A limit on size lies between sizes that were timed, and was not itself swept.
// Other GPUs use the same values.
#pragma once

namespace quantops::cuda::tuning {

// In a larger job, blocks that start early only get in the way of the kernel before.
inline constexpr int kMostEarlyEdgeValues = 5 << 20;

// Chunk kernels: threads in a block, and the same for grids that do not fill the GPU.
inline constexpr int kChunkThreads = 256;
inline constexpr int kFewChunkThreads = 128;
inline constexpr int kSmallGridThreads = 20480;
// Gated activations keep the smaller blocks up to this many threads.
inline constexpr int kSmallGatedGridThreads = 262144;

// A grid's load is its threads for each multiprocessor. Between the first two loads a quantizer's grid is cut
// into two blocks for each. From there to the third, it is about one wave.
inline constexpr int kEvenLoadFrom = 512;
inline constexpr int kEvenLoadUpTo = 1024;
inline constexpr int kLateStartUpTo = 1536;

// Column-major and swizzled byte scales: the fewest rows for which warps stack them.
inline constexpr int kFewestRowsToStack = 16;

// With rows to skip: the chunks that a thread takes, in grids from this size.
inline constexpr int kMaskedSteps = 4;
inline constexpr int kMaskedStepsFromThreads = 524288;

// Row kernels: rows are spread over more threads up to this many in all, and this many in a row. A light row
// has one input and at most one scale.
inline constexpr int kSpreadRowThreads = 131072;
inline constexpr int kWidestSpreadRow = 512;
inline constexpr int kWidestSpreadLightRow = 256;
// The values in a narrow row, and the threads in a block of rows that need a warp at most.
inline constexpr int kWidestNarrowRow = 256;
inline constexpr int kNarrowRowThreads = 128;

// Head kernels: the most heads that a thread takes, as long as the queries or keys keep this many threads.
inline constexpr int kMostHeadSteps = 4;
inline constexpr int kFewestHeadThreads = 65536;

// The fewest columns for the tile kernel and the span kernels. Large spans may be narrower.
inline constexpr int kNarrowestTile = 16;
inline constexpr int kNarrowestSpan = 256;
inline constexpr int kNarrowestLargeSpan = 64;
inline constexpr int kLargeSpan = 8192;

// Kernels that take several launches: blocks for each multiprocessor.
inline constexpr int kSpanBlocksPerSm = 4;
inline constexpr int kLongRowBlocksPerSm = 4;
inline constexpr int kThinBlocksPerSm = 6;

// Column kernels: threads across a strip, the tallest band that is done in one launch, and the tallest that
// lets the next kernel start early.
inline constexpr int kColumnLanes = 16;
inline constexpr int kOneLaunchColumnRows = 512;
inline constexpr int kEarlyStartColumnRows = 128;

// A band is thin if it is this short or this narrow. Short ones need enough columns in all to fill the GPU.
inline constexpr int kTallestThinBand = 16;
inline constexpr int kWidestThinBand = 31;
inline constexpr int kFewestThinColumns = 32768;

}  // namespace quantops::cuda::tuning
