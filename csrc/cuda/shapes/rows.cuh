// The kernel shape that holds a whole row, or a large group, in registers: for norms and per-row scales.
#pragma once

#include "cuda/shapes/chunks.cuh"
#include "cuda/sums.cuh"

namespace quantops::cuda {

template <class T>
inline constexpr int kValuesPerThread = T::kBits == 16 ? 32 : 24;

template <class T>
inline constexpr int64_t kLongestRow = kMostThreads * kValuesPerThread<T>;

// A segment is a row, or a group of one. Its threads are blockDim.x: a power of two up to a warp, with
// blockDim.y segments in a block, or else whole warps. A warp's chunks are adjacent, and its lanes take them
// in turns. With several chunks for each thread a segment has a warp at least, so their distance is a
// constant.
struct RowGrid {
  int64_t segments, per_row;
  Divider64 by_per_row;
  int size, last_size;
  bool has_mask;
  NextKernel next = NextKernel::anyones();
  // For a norm's small groups.
  int group_lanes_log2, last_group;
  PaddingBlocks padding;
};

// `sums[j]` is that of a thread's chunk j.
template <int Chunks>
__device__ __forceinline__ float sum_segment(float (&sums)[Chunks]) {
  if (__builtin_expect(blockDim.x > kWarpSize, 1)) return sum_block(sums);
  for (float& sum : sums) sum = sum_lanes(sum, Chunks == 1 ? blockDim.x : kWarpSize);
  return sum_in_order<Chunks>(sums);
}

// With `SharesScale` the segment is one group. Otherwise each chunk goes to the sink by itself.
// With few rows every branch adds to the latency, so the usual path has next to none.
template <int N, int Chunks, bool IsRegular, bool SharesScale, class Producer, class Sink, class Mask>
__global__ void __launch_bounds__(kMostThreads)
    row_kernel(const __grid_constant__ RowGrid grid, const __grid_constant__ Producer producer,
               const __grid_constant__ Sink sink, const __grid_constant__ Mask mask) {
  static_assert(!Producer::kLocatesFactor);
  using T = typename Producer::T;
  if (Sink::kHasGroups && grid.padding.run(grid.next)) return;
  const int64_t wanted = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const bool is_live = wanted < grid.segments;
  int64_t row = is_live ? wanted : 0, index = 0;
  if (!Producer::kIsNorm && grid.per_row > 1) {
    const int64_t segment = row;
    row = grid.by_per_row.divide(segment);
    index = segment - row * grid.per_row;
  }
  const bool is_last = Producer::kIsNorm || index == grid.per_row - 1;
  int size = !is_live ? 0 : is_last ? grid.last_size : grid.size;
  const int first_chunk = threadIdx.x / kWarpSize * (kWarpSize * Chunks) + threadIdx.x % kWarpSize;
  const int64_t first_col = index * grid.size + first_chunk * N;
  const auto place_of = [&](int j) {
    const int ahead = j * kWarpSize * N;
    return Place<IsRegular>{row, first_col + ahead,
                            count_within<N, IsRegular>(size - first_chunk * N - ahead)};
  };
  const auto for_each_chunk = [&](auto body) {
#pragma unroll
    for (int j = 0; j < Chunks; ++j) body(j);
  };

  Group whole = {index, 1, is_live && threadIdx.x == 0, is_last};
  const char* output = sink.locate(place_of(0), whole);
  if constexpr (Producer::kIsNorm)
    producer.compute_addresses_now(place_of(0), output);
  else
    compute_now(producer.first_address(place_of(0)), output, whole.scale);
  wait_for_earlier_kernels(grid.next);
  if constexpr (std::is_same_v<Mask, RowMask>) {
    if (__builtin_expect(grid.has_mask, 0)) {
      const bool is_skipped = mask.skips(row);
      if (is_skipped) {
#pragma unroll 1
        for (int j = 0; j < Chunks; ++j) {
          sink.template skip<N>(place_of(j), whole, mask);
          whole.is_first_lane = false;
        }
        size = 0;
      }
      if (__all_sync(kFullWarp, is_skipped)) return;
    }
  }

  // Where there are registers for it, all the loads are in flight together.
  using Fetched = decltype(producer.template fetch<N>(place_of(0)));
  constexpr bool kFetchesAll =
      sizeof(Fetched) * Chunks <= (IsRegular ? tuning::kRowFetchBytes : tuning::kIrregularRowFetchBytes);
  Fetched fetched[Chunks];
  const auto fetch = [&](int j) { fetched[j] = producer.template fetch<N>(place_of(j)); };
  if constexpr (kFetchesAll) for_each_chunk(fetch);
  Chunk<T, N> chunks[Chunks];
  for_each_chunk([&](int j) {
    if constexpr (!kFetchesAll) fetch(j);
    chunks[j] = producer.compute(fetched[j], place_of(j));
  });
  const float global_scale = sink.global_scale(row);

  if constexpr (Producer::kIsNorm) {
    Chunk<T, N> weights[Chunks];
    for_each_chunk([&](int j) { weights[j] = producer.template fetch_weights<N>(place_of(j)); });
    float sums[Chunks];
    for_each_chunk([&](int j) { sums[j] = sum_of_squares(chunks[j]); });
    const float inverse_rms = producer.inverse_rms(sum_segment(sums));
    if (__builtin_expect(producer.has_early_weights(place_of(0)), 1)) {
      for_each_chunk(
          [&](int j) { chunks[j] = producer.normalize(chunks[j], weights[j].widen(), inverse_rms); });
    } else {
      for_each_chunk([&](int j) {
        chunks[j] =
            producer.normalize(chunks[j], producer.template load_weights<N>(place_of(j)), inverse_rms);
      });
    }
  }

  if constexpr (SharesScale) {
    PackedRange<T, Sink::kIsSigned> packed = {};
    for_each_chunk([&](int j) { packed.add(chunks[j]); });
    const Range range = __builtin_expect(blockDim.x > kWarpSize, 1)
                            ? merge_block<Sink::kIsSigned>(packed.total())
                            : merge_lanes<Sink::kIsSigned>(packed.total(), blockDim.x);
    const Scale scale = sink.scale_of(range, global_scale);
    for_each_chunk([&](int j) { sink.write_codes(chunks[j], place_of(j), scale, range); });
    sink.write_scale(row, whole, scale);
  } else {
    constexpr int kKnownLanesLog2 = ceil_log2(Sink::kGroupSize / N);
    const int lanes_log2 = Sink::kGroupSize != 0 ? kKnownLanesLog2 : grid.group_lanes_log2;
    for_each_chunk([&](int j) {
      const auto place = place_of(j);
      const int chunk = first_chunk + j * kWarpSize, lanes = 1 << lanes_log2;
      Group group = {chunk >> lanes_log2, lanes, place.count > 0 && (chunk & (lanes - 1)) == 0,
                     chunk >> lanes_log2 == grid.last_group};
      sink.locate(place, group);
      sink.consume(chunks[j], place, group, global_scale);
    });
  }
}

template <int N, int Chunks, bool IsRegular, bool SharesScale, class Producer, class Sink>
void launch_row_kernel(RowGrid grid, const Source& source, const Sink& sink, Runtime& runtime) {
  // Only norms come here with rows of a warp's chunks or fewer, and those take one chunk for each thread.
  if constexpr (Chunks > 1 && Producer::kIsNorm && !SharesScale) {
    if (grid.size <= N * kWarpSize)
      return launch_row_kernel<N, 1, IsRegular, SharesScale, Producer>(grid, source, sink, runtime);
  }
  using Mask = MaskFor<Producer, Sink>;
  const int64_t needed = ceil_div(grid.size, N * Chunks);
  const int64_t lanes = Chunks == 1 && needed < kWarpSize
                            ? 1 << at_least(ceil_log2(needed), grid.group_lanes_log2)
                            : round_up(at_least<int64_t>(needed, 1), kWarpSize);
  const dim3 threads(lanes, lanes <= kWarpSize ? tuning::kNarrowRowThreads / lanes : 1);
  const int64_t blocks = grid.padding.append(sink, ceil_div(grid.segments, threads.y), threads.x * threads.y);
  launch(runtime, row_kernel<N, Chunks, IsRegular, SharesScale, Producer, Sink, Mask>, blocks, threads, grid,
         Producer(source), sink, Mask(source.mask));
}

// Whether to give a segment this many threads, with 32 bytes of each input for each. Otherwise they hold all
// they can, which keeps more loads in flight but takes a thread longer.
template <bool SharesScale, class Producer, class Sink>
bool should_spread(int64_t segments, int64_t threads) {
  if (threads <= kWarpSize) return true;
  const bool is_light = !Producer::kReadsTwo && (SharesScale || !Sink::kHasGroups);
  if (threads > (is_light ? tuning::kWidestSpreadLightRow : tuning::kWidestSpreadRow)) return false;
  // An add-norm that holds all it can has too few registers left.
  return (Producer::kIsNorm && Producer::kReadsTwo) || segments * threads <= tuning::kSpreadRowThreads;
}

// `group_size` is a norm's small group: N times a power of two.
template <int N, bool SharesScale, class Producer, class Sink>
bool launch_rows(const Source& source, const Sink& sink, Runtime& runtime, int64_t segment_size,
                 int64_t group_size = N) {
  RowGrid grid;
  grid.has_mask = source.mask.is_present();
  grid.per_row = at_least<int64_t>(ceil_div(source.cols, segment_size), 1);
  grid.by_per_row = Divider64(grid.per_row);
  grid.segments = source.rows * grid.per_row;
  grid.size = static_cast<int>(segment_size);
  grid.last_size = static_cast<int>(source.cols - (grid.per_row - 1) * segment_size);
  grid.group_lanes_log2 = ceil_log2(group_size / N);
  grid.last_group = static_cast<int>(ceil_div(source.cols, group_size) - 1);

  constexpr int kMostChunks = kValuesPerThread<typename Producer::T> / N, kSpread = Producer::kQuantizedChunk;
  if (!is_regular(source, sink, N, segment_size, N)) {
    if constexpr (kHasIrregularKernel<Producer, Sink>)
      launch_row_kernel<N, kMostChunks, false, SharesScale, Producer>(grid, source, sink, runtime);
    return kHasIrregularKernel<Producer, Sink>;
  }
  if (should_spread<SharesScale, Producer, Sink>(grid.segments, segment_size / kSpread))
    launch_row_kernel<N, kSpread / N, true, SharesScale, Producer>(grid, source, sink, runtime);
  else
    launch_row_kernel<N, kMostChunks, true, SharesScale, Producer>(grid, source, sink, runtime);
  return true;
}

}  // namespace quantops::cuda
