// The kernel shape for elementwise work and small groups: a flat grid with one chunk for each thread.
#pragma once

#include "cuda/shapes/chunk_grid.cuh"
#include "cuda/sinks.cuh"

namespace quantops::cuda {

struct NoMask {
  explicit NoMask(const RowMask&) {}
};

// Of the producers, only gated activations skip rows.
template <class Producer, class Sink>
using MaskFor = std::conditional_t<Producer::kIsGated || Sink::kTakesMask, RowMask, NoMask>;

template <class Producer, class Sink>
inline constexpr bool kHasIrregularKernel =
    (Producer::kFusesIrregular || !Sink::kHasGroups) && !Sink::kIsShortcut;

template <class Producer, class Sink>
inline constexpr bool kHasStackedKernel =
    (Producer::kIsPlainLoad || Producer::kIsGated) && Sink::kHasByteScales && Sink::kGroupSize != 0;

// A loop over several chunks costs registers, so only the usual regular gated kernels have one.
template <Walk Kind, class Producer, class Sink>
inline constexpr bool kHasSteps =
    Kind == Walk::kRegular && Producer::kIsGated && (!Sink::kHasGroups || Sink::kGroupSize != 0);

template <class Producer, class Sink>
inline constexpr bool kIsHeavy = Producer::kIsGated && Sink::kHasGroups;

template <class Producer, class Sink>
constexpr int chunk_threads() {
  if (kIsHeavy<Producer, Sink>) return tuning::kGatedQuantizerThreads;
  return Producer::kIsPlainLoad && Sink::kIsShortcut ? tuning::kUsualGroupThreads : tuning::kChunkThreads;
}

// 0 leaves the choice to the compiler.
template <Walk Kind, class Producer, class Sink>
constexpr int chunk_registers() {
  if (Kind != Walk::kIrregular) return Producer::kIsGated && !Sink::kHasGroups ? tuning::kGatedRegisters : 0;
  if (Producer::T::kBits == 32 || kIsHeavy<Producer, Sink>) return tuning::kWideIrregularRegisters;
  return Producer::kReadsTwo ? tuning::kPairedIrregularRegisters : 0;
}

template <int N, Walk Kind, class Producer, class Sink, class Mask>
__global__ void __launch_bounds__(kMostChunkThreads,
                                  blocks_with_registers(kMostChunkThreads,
                                                        chunk_registers<Kind, Producer, Sink>()))
    chunk_kernel(const __grid_constant__ ChunkGrid grid, const __grid_constant__ Producer producer,
                 const __grid_constant__ Sink sink, const __grid_constant__ Mask mask) {
  constexpr bool kIsRegular = Kind != Walk::kIrregular, kIsMasked = std::is_same_v<Mask, RowMask>;
  constexpr int kKnownSize = Sink::kHasGroups ? Sink::kGroupSize : N;
  if (Sink::kHasGroups && grid.padding.run(grid.next)) return;
  constexpr int kKnownLanesLog2 = ceil_log2(kKnownSize / N);
  static_assert(Kind != Walk::kStacked || kKnownSize <= N * kStackLanes);
  const int lanes_log2 = kKnownSize != 0 ? kKnownLanesLog2 : grid.lanes_log2;
  const int group_size = kKnownSize != 0 ? kKnownSize : grid.group_size;
  const int steps = kHasSteps<Kind, Producer, Sink> ? grid.steps : 1;
  const auto first_row = static_cast<std::conditional_t<kIsRegular, uint32_t, int64_t>>(grid.first_row);
  if constexpr (kIsMasked) {
    if (__builtin_expect(grid.ignores_skipped, 0) && grid.skips_block(mask)) return;
  }

#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const uint32_t slot = (blockIdx.x * steps + step) * blockDim.x + threadIdx.x;
    if (Kind != Walk::kStacked && slot >= grid.slots) return;
    const auto [row, in_row] = grid.locate<Kind>(slot);
    if (Kind == Walk::kStacked && row >= grid.rows) return;
    const uint32_t index = in_row >> lanes_log2;
    const int in_group = (in_row & ((1 << lanes_log2) - 1)) * N;
    const bool is_last = index == grid.last_group;
    const int remaining =
        kIsRegular && kKnownSize != 0 ? N : (is_last ? grid.last_group_size : group_size) - in_group;
    const int64_t col =
        kKnownSize != 0 ? int64_t{in_row} * N : int64_t{index} * static_cast<uint32_t>(group_size) + in_group;
    Place<kIsRegular> place = {first_row + row, col, count_within<N, kIsRegular>(remaining)};
    Group group = {index, 1 << lanes_log2, in_group == 0, is_last};

    producer.locate(place);
    const char* output = sink.locate(place, group);
    const char* side = Sink::kHasGroups ? group.scale : Producer::kLocatesFactor ? place.factor : output;
    compute_now(producer.first_address(place), output, side);
    wait_for_earlier_kernels(grid.next);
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

template <int N, Walk Kind, class Producer, class Sink>
void launch_walk(const Source& source, const Sink& sink, Runtime& runtime, int64_t group_size) {
  using Mask = std::conditional_t<Kind == Walk::kStacked, NoMask, MaskFor<Producer, Sink>>;
  constexpr ChunkGrid::Kernel kKernel = {.walk = Kind,
                                         .has_steps = kHasSteps<Kind, Producer, Sink>,
                                         .quantizes = Sink::kHasGroups || Producer::kIsPlainLoad,
                                         .threads = chunk_threads<Producer, Sink>()};
  ChunkGrid grid(source, N, group_size);
  if constexpr (Sink::kHasGroups)
    grid.ignores_skipped &= sink.scales.packing != Packing::kSwizzled || grid.last_group % 4 == 3;
  while (const int threads = grid.advance(source.rows, kKernel, runtime)) {
    const int64_t blocks = grid.padding.append(sink, ceil_div(grid.slots, threads * grid.steps), threads);
    grid.next = NextKernel::anyones(!(Producer::kMayDelayNextKernel && grid.is_about_one_wave));
    launch(runtime, chunk_kernel<N, Kind, Producer, Sink, Mask>, blocks, threads, grid, Producer(source),
           sink, Mask(source.mask));
  }
}

// Says whether there is a kernel for the call, as there always is for plain loads and for stores.
template <int N, class Producer, class Sink>
bool launch_chunks(const Source& source, const Sink& sink, Runtime& runtime, int64_t group_size = N) {
  if (!is_regular(source, sink, N, group_size, Sink::kGroupSize != 0 ? Sink::kGroupSize : N)) {
    if constexpr (kHasIrregularKernel<Producer, Sink>)
      launch_walk<N, Walk::kIrregular, Producer>(source, sink, runtime, group_size);
    return kHasIrregularKernel<Producer, Sink>;
  }
  if constexpr (kHasStackedKernel<Producer, Sink>) {
    if (sink.scales.interleaves_rows() && suits_stacking(source)) {
      launch_walk<N, Walk::kStacked, Producer>(source, sink, runtime, group_size);
      return true;
    }
  }
  launch_walk<N, Walk::kRegular, Producer>(source, sink, runtime, group_size);
  return true;
}

template <class Producer>
void store_chunks(const Source& source, Rows output, Runtime& runtime) {
  launch_chunks<Producer::kStoredChunk, Producer>(source, Store<typename Producer::T>{{}, output}, runtime);
}

}  // namespace quantops::cuda
