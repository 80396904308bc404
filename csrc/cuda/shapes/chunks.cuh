// The kernel shape for elementwise work and small groups: a flat grid with one chunk for each thread.
#pragma once

#include "cuda/sinks.cuh"
#include "cuda/tuning.h"

namespace quantops::cuda {

// Blocks past a grid's own clear the padding rows of swizzled scales.
struct PaddingBlocks {
  uint32_t first_block = UINT32_MAX;
  SwizzlePadding padding;

  // Returns the size of the whole grid.
  template <class Sink>
  int64_t append(const Sink& sink, int64_t rows, int64_t blocks, int threads) {
    if constexpr (Sink::kHasGroups) padding = SwizzlePadding(sink.scales, rows);
    first_block = static_cast<uint32_t>(blocks);
    return blocks + ceil_div(padding.pieces, threads);
  }

  __device__ __forceinline__ bool run() const {
    if (__builtin_expect(blockIdx.x < first_block, 1)) return false;
    const int64_t piece =
        (int64_t{blockIdx.x - first_block} * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    wait_for_earlier_kernels();
    if (piece < padding.pieces) padding.clear(piece);
    return true;
  }
};

// A group takes a power of two of threads, of which the last may be idle or have a short chunk.
// Without groups, each chunk counts as one.
struct ChunkGrid {
  int64_t first_row;
  uint32_t rows, slots, slots_per_row;
  Divider32 by_slots_per_row;
  uint32_t last_group;
  int group_size, last_group_size, lanes_log2;
  int steps;
  bool has_mask;
  bool ignores_skipped;  // nothing at all is written for a skipped row
  PaddingBlocks padding;
};

struct NoMask {
  explicit NoMask(const RowMask&) {}
};

template <class Producer, class Sink>
using MaskFor = std::conditional_t<Producer::kTakesMask || Sink::kTakesMask, RowMask, NoMask>;

template <class Producer, class Sink>
inline constexpr bool kHasIrregularKernel =
    (Producer::kFusesIrregular || !Sink::kHasGroups) && !Sink::kIsShortcut;

// A loop over several chunks costs registers, so only the usual regular kernels that take a mask have one.
template <class Producer, class Sink>
inline constexpr bool kHasSteps = Producer::kTakesMask && (!Sink::kHasGroups || Sink::kGroupSize != 0);

// Along a row, every column-major scale would be a write to a sector of its own, which is slow when scales
// are as dense as the one-byte ones. There a warp takes a few chunks from each of a stack of rows.
inline constexpr int kStackRows = 4;
inline constexpr int kStackLanes = kWarpSize / kStackRows;
inline constexpr int kFewestRowsToStack = 32;

template <class Producer, class Sink>
inline constexpr bool kHasStackedKernel =
    Producer::kIsPlainLoad && Sink::kHasByteScales && Sink::kGroupSize != 0;

struct Slot {
  uint32_t row, in_row;
};

template <bool IsStacked>
__device__ __forceinline__ Slot locate_slot(const ChunkGrid& grid, uint32_t slot) {
  const uint32_t in_stacks = IsStacked ? slot / kWarpSize * kStackLanes + slot % kStackLanes : slot;
  const uint32_t stack = grid.by_slots_per_row.divide(in_stacks);
  return {IsStacked ? stack * kStackRows + slot % kWarpSize / kStackLanes : stack,
          in_stacks - stack * grid.slots_per_row};
}

// Whether all of a block's rows are skipped, for blocks of at most 32 rows.
__device__ __forceinline__ bool skips_block(const ChunkGrid& grid, const RowMask& mask) {
  const uint32_t size = grid.steps * blockDim.x, first_slot = blockIdx.x * size;
  const uint32_t first = grid.by_slots_per_row.divide(first_slot);
  const uint32_t last = grid.by_slots_per_row.divide(min(first_slot + size, grid.slots) - 1);
  wait_for_earlier_kernels();
  return last - first < kWarpSize &&
         __all_sync(kFullWarp, mask.skips(grid.first_row + min(first + threadIdx.x % kWarpSize, last)));
}

// Left to choose, the compiler gives irregular kernels with wide inputs too few registers, and spills.
template <int N, bool IsRegular, class Producer, class Sink, class Mask, bool IsStacked = false>
__global__ void __launch_bounds__(
    512, !IsRegular && (Producer::T::kBits == 32 || (Producer::kTakesMask && Sink::kHasGroups)) ? 2 : 0)
    chunk_kernel(const __grid_constant__ ChunkGrid grid, const __grid_constant__ Producer producer,
                 const __grid_constant__ Sink sink, const __grid_constant__ Mask mask) {
  constexpr bool kIsMasked = std::is_same_v<Mask, RowMask>;
  constexpr int kKnownSize = Sink::kHasGroups ? Sink::kGroupSize : N;
  if (Sink::kHasGroups && !Sink::kIsShortcut && grid.padding.run()) return;
  constexpr int kKnownLanesLog2 = ceil_log2(kKnownSize / N);
  const int lanes_log2 = kKnownSize != 0 ? kKnownLanesLog2 : grid.lanes_log2;
  const int group_size = kKnownSize != 0 ? kKnownSize : grid.group_size;
  const int steps = IsRegular && kHasSteps<Producer, Sink> ? grid.steps : 1;
  if constexpr (kIsMasked) {
    if (__builtin_expect(grid.ignores_skipped, 0) && skips_block(grid, mask)) return;
  }

#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const uint32_t slot = (blockIdx.x * steps + step) * blockDim.x + threadIdx.x;
    if (!IsStacked && slot >= grid.slots) return;
    const auto [row, in_row] = locate_slot<IsStacked>(grid, slot);
    if (IsStacked && row >= grid.rows) return;
    const uint32_t index = in_row >> lanes_log2;
    const int in_group = (in_row & ((1 << lanes_log2) - 1)) * N;
    const bool is_last = index == grid.last_group;
    const int remaining =
        IsRegular && kKnownSize != 0 ? N : (is_last ? grid.last_group_size : group_size) - in_group;
    const int64_t col =
        kKnownSize != 0 ? int64_t{in_row} * N : int64_t{index} * static_cast<uint32_t>(group_size) + in_group;
    Place<IsRegular> place = {grid.first_row + row, col, count_within<N, IsRegular>(remaining)};
    Group group = {index, 1 << lanes_log2, in_group == 0, is_last};

    const char* output = sink.locate(place, group);
    wait_for_earlier_kernels(producer.first_address(place), output, Sink::kHasGroups ? group.scale : output);
    if constexpr (kIsMasked) {
      if (__builtin_expect(grid.has_mask, 0)) {
        const bool is_skipped = mask.skips(place.row);
        if (is_skipped) sink.template skip<N>(place, group, mask);
        // Beside a row that is in use, a skipped one stays for the shuffles, with nothing to do.
        if (Sink::kHasGroups ? __all_sync(kFullWarp, is_skipped) : is_skipped) continue;
        if (Sink::kHasGroups && is_skipped) place.count = 0, group.is_first_lane = false;
      }
    }
    const auto fetched = producer.template fetch<N>(place);
    const float global_scale = sink.global_scale(place.row);
    sink.consume(producer.compute(fetched, place), place, group, global_scale);
  }
}

template <int N>
inline constexpr int kLargestSmallGroup = kWarpSize * N;

// Says whether there is a kernel for the call, as there always is for plain loads and for stores.
template <int N, class Producer, class Sink>
bool launch_chunks(const Source& source, const Sink& sink, Runtime& runtime, int64_t group_size = N) {
  using Mask = MaskFor<Producer, Sink>;
  auto* kernel = chunk_kernel<N, true, Producer, Sink, Mask>;
  const bool regular = is_regular(source, sink, N, group_size, Sink::kGroupSize != 0 ? Sink::kGroupSize : N);
  if (!regular) {
    if constexpr (kHasIrregularKernel<Producer, Sink>)
      kernel = chunk_kernel<N, false, Producer, Sink, Mask>;
    else
      return false;
  }
  constexpr int64_t kMostSlots = int64_t{1} << 31;
  const int64_t groups = at_least<int64_t>(ceil_div(source.cols, group_size), 1);
  ChunkGrid grid;
  grid.has_mask = source.mask.is_present();
  grid.ignores_skipped = grid.has_mask && !source.mask.fills;
  if constexpr (Sink::kHasGroups)
    grid.ignores_skipped &= sink.scales.packing != Packing::kSwizzled || groups % 4 == 0;
  grid.lanes_log2 = ceil_log2(ceil_div(group_size, N));
  const int64_t slots_per_row = groups << grid.lanes_log2;
  if (slots_per_row >= kMostSlots) throw std::runtime_error("expected rows of under 2^31 groups or chunks");
  grid.slots_per_row = static_cast<uint32_t>(slots_per_row);
  grid.by_slots_per_row = Divider32(grid.slots_per_row);
  grid.last_group = static_cast<uint32_t>(groups - 1);
  grid.group_size = static_cast<int>(group_size);
  grid.last_group_size = static_cast<int>(source.cols - (groups - 1) * group_size);

  // Indices within a launch are 32 bits wide, so the largest inputs take several.
  const int64_t rows_at_once = source.rows < kMostSlots && source.rows * slots_per_row < kMostSlots
                                   ? source.rows
                                   : kMostSlots / slots_per_row;
  bool stacks = false;
  if constexpr (kHasStackedKernel<Producer, Sink>) {
    stacks = regular && sink.scales.packing == Packing::kStrided &&
             sink.scales.rows.stride < sink.scales.group_stride && rows_at_once >= kFewestRowsToStack;
    if (stacks) kernel = chunk_kernel<N, true, Producer, Sink, Mask, true>;
  }
  const bool is_heavy = Producer::kTakesMask && Sink::kHasGroups && !grid.has_mask;
  for (grid.first_row = 0; grid.first_row < source.rows; grid.first_row += rows_at_once) {
    grid.rows = static_cast<uint32_t>(at_most(rows_at_once, source.rows - grid.first_row));
    const int64_t slots =
        stacks ? round_up(ceil_div(grid.rows, kStackRows) * slots_per_row, kStackLanes) * kStackRows
               : grid.rows * slots_per_row;
    const int threads =
        is_heavy || slots <= tuning::kSmallGridThreads ? tuning::kFewChunkThreads : tuning::kChunkThreads;
    grid.slots = static_cast<uint32_t>(slots);
    const bool takes_steps = regular && kHasSteps<Producer, Sink> && grid.has_mask;
    grid.steps = takes_steps && slots >= tuning::kMaskedStepsFromThreads ? tuning::kMaskedSteps : 1;
    const int64_t blocks =
        grid.padding.append(sink, source.rows, ceil_div(slots, threads * grid.steps), threads);
    launch(runtime, kernel, blocks, threads, grid, Producer(source), sink, Mask(source.mask));
  }
  return true;
}

template <class Producer>
void store_chunks(const Source& source, Rows output, Runtime& runtime) {
  launch_chunks<Producer::kStoredChunk, Producer>(source, Store<typename Producer::T>{{}, output}, runtime);
}

}  // namespace quantops::cuda
