// The kernel shape that holds a whole row, or a large group, in registers: for norms and per-row scales.
#pragma once

#include "cuda/shapes/chunks.cuh"

namespace quantops::cuda {

inline constexpr int kMostThreads = 1024;

template <class T>
inline constexpr int kValuesPerThread = T::kBits == 16 ? 32 : 24;

template <class T>
inline constexpr int64_t kLongestRow = kMostThreads * kValuesPerThread<T>;

// A segment is a row, or a group of one. Its threads are blockDim.x: a power of two up to a warp, with
// blockDim.y segments in a block, or else whole warps. Thread x has chunks x, x + blockDim.x and so on.
struct RowGrid {
  int64_t segments, per_row;
  Divider64 by_per_row;
  int size, last_size;
  int chunks;
  bool has_mask;
  // For a norm's small groups.
  int group_lanes_log2, last_group;
  PaddingBlocks padding;
};

// A row's squares are summed in runs of four, and the runs in a balanced tree in index order. That tree is
// the same for every chunk size and thread count, so a row's bytes do not depend on the batch or the sink.
template <class T, int N>
__device__ __forceinline__ float sum_of_squares(const Chunk<T, N>& chunk) {
  const Floats<N> values = chunk.widen();
  float runs[N / 4];
  for (int run = 0; run < N / 4; ++run) {
    const float* v = values.at + 4 * run;
    runs[run] = fmaf(v[3], v[3], fmaf(v[2], v[2], fmaf(v[1], v[1], v[0] * v[0])));
  }
  if constexpr (N == 8)
    return runs[0] + runs[1];
  else
    return (runs[0] + runs[1]) + (runs[2] + runs[3]);
}

template <int Count>
__device__ __forceinline__ void sum_lanes(float (&sums)[Count], int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    for (float& sum : sums) sum += __shfl_xor_sync(kFullWarp, sum, distance);
  }
}

template <int Count>
__device__ __forceinline__ float sum_segment(float (&sums)[Count]) {
  static_assert(Count <= 4);
  constexpr int kPerLane = Count <= 2 ? 2 : 4;
  __shared__ float of_warps[kPerLane * kWarpSize];
  float parts[4] = {};
  const auto sum_parts = [&] {
    return kPerLane == 2 ? parts[0] + parts[1] : (parts[0] + parts[1]) + (parts[2] + parts[3]);
  };
  if (blockDim.x <= kWarpSize) {
    sum_lanes(sums, blockDim.x);
    for (int j = 0; j < Count; ++j) parts[j] = sums[j];
    return sum_parts();
  }
  const int warps = blockDim.x / kWarpSize, warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  if constexpr (Count == 2) {
    // Even lanes carry one sum on and odd lanes the other, which halves the shuffles.
    float sum = (lane & 1 ? sums[1] : sums[0]) + __shfl_xor_sync(kFullWarp, lane & 1 ? sums[0] : sums[1], 1);
    for (int distance = 2; distance < kWarpSize; distance *= 2)
      sum += __shfl_xor_sync(kFullWarp, sum, distance);
    if (lane < 2) of_warps[lane * warps + warp] = sum;
  } else {
    sum_lanes(sums, kWarpSize);
    for (int j = 0; j < Count; ++j) {
      if (lane == 0) of_warps[j * warps + warp] = sums[j];
    }
  }
  __syncthreads();
  for (int i = 0; i < kPerLane; ++i) {
    if (kPerLane * lane + i < Count * warps) parts[i] = of_warps[kPerLane * lane + i];
  }
  float total[1] = {sum_parts()};
  sum_lanes(total, kWarpSize);
  return total[0];
}

// With `SharesScale` the segment is one group. Otherwise each chunk goes to the sink by itself.
template <int N, int Chunks, bool IsRegular, bool SharesScale, class Producer, class Sink, class Mask>
__global__ void __launch_bounds__(kMostThreads)
    row_kernel(const __grid_constant__ RowGrid grid, const __grid_constant__ Producer producer,
               const __grid_constant__ Sink sink, const __grid_constant__ Mask mask) {
  using T = typename Producer::T;
  if (Sink::kHasGroups && !Sink::kIsShortcut && grid.padding.run()) return;
  const int64_t wanted = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const bool is_live = wanted < grid.segments;
  int64_t row = is_live ? wanted : 0, index = 0;
  if (!Producer::kIsNorm && grid.per_row > 1) {
    const int64_t segment = row;
    row = grid.by_per_row.divide(segment);
    index = segment - row * grid.per_row;
  }
  const bool is_last = index == grid.per_row - 1;
  int size = !is_live ? 0 : is_last ? grid.last_size : grid.size;
  const auto place_of = [&](int j) {
    const int offset = (threadIdx.x + j * blockDim.x) * N;
    return Place<IsRegular>{row, index * grid.size + offset, count_within<N, IsRegular>(size - offset)};
  };
  const auto for_each_chunk = [&](auto body) {
#pragma unroll
    for (int j = 0; j < Chunks; ++j) {
      if (j == 0 || j < grid.chunks) body(j);
    }
  };

  Group whole = {index, 1, is_live && threadIdx.x == 0, is_last};
  const char* output = sink.locate(place_of(0), whole);
  wait_for_earlier_kernels(producer.first_address(place_of(0)), output, SharesScale ? whole.scale : output);
  if constexpr (std::is_same_v<Mask, RowMask>) {
    const bool is_skipped = grid.has_mask && mask.skips(row);
    if (is_skipped) {
#pragma unroll 1
      for (int j = 0; j < grid.chunks; ++j) {
        sink.template skip<N>(place_of(j), whole, mask);
        whole.is_first_lane = false;
      }
      size = 0;
    }
    if (__all_sync(kFullWarp, is_skipped)) return;
  }

  Chunk<T, N> chunks[Chunks] = {};
  using Fetched = decltype(producer.template fetch<N>(place_of(0)));
  if constexpr (sizeof(Fetched) * Chunks <= (Producer::kIsNorm || !IsRegular ? 96 : 128)) {
    // Without a branch between them, all the loads are in flight together.
    Fetched fetched[Chunks];
#pragma unroll
    for (int j = 0; j < Chunks; ++j) fetched[j] = producer.template fetch<N>(place_of(j));
    if constexpr (std::is_same_v<Fetched, Chunk<T, N>>) {
      for (int j = 0; j < Chunks; ++j) chunks[j] = fetched[j];
    }
    for_each_chunk([&](int j) { chunks[j] = producer.compute(fetched[j], place_of(j)); });
  } else {
    for_each_chunk(
        [&](int j) { chunks[j] = producer.compute(producer.template fetch<N>(place_of(j)), place_of(j)); });
  }
  const float global_scale = sink.global_scale(row);

  [[maybe_unused]] float inverse_rms;
  [[maybe_unused]] Chunk<T, N> weights[Chunks];
  if constexpr (Producer::kIsNorm) {
#pragma unroll
    for (int j = 0; j < Chunks; ++j) weights[j] = producer.template fetch_weights<N>(place_of(j));
    float sums[Chunks] = {};
    for_each_chunk([&](int j) { sums[j] = sum_of_squares(chunks[j]); });
    inverse_rms = producer.inverse_rms(sum_segment(sums));
  }

  if constexpr (SharesScale) {
    PackedRange<T, Sink::kIsSigned> packed = {};
    for_each_chunk([&](int j) {
      if constexpr (Producer::kIsNorm)
        chunks[j] = producer.normalize(chunks[j], weights[j], place_of(j), inverse_rms);
      packed.add(chunks[j]);
    });
    const Range range = blockDim.x <= kWarpSize ? merge_lanes<Sink::kIsSigned>(packed.total(), blockDim.x)
                                                : merge_block<Sink::kIsSigned>(packed.total());
    const Scale scale = sink.scale_of(range, global_scale);
    for_each_chunk([&](int j) { sink.write_codes(chunks[j], place_of(j), scale, range); });
    sink.write_scale(row, whole, scale);
  } else {
    constexpr int kKnownLanesLog2 = ceil_log2(Sink::kGroupSize / N);
    const int lanes_log2 = Sink::kGroupSize != 0 ? kKnownLanesLog2 : grid.group_lanes_log2;
    for_each_chunk([&](int j) {
      const auto place = place_of(j);
      const int chunk = threadIdx.x + j * blockDim.x, lanes = 1 << lanes_log2;
      Group group = {chunk >> lanes_log2, lanes, place.count > 0 && (chunk & (lanes - 1)) == 0,
                     chunk >> lanes_log2 == grid.last_group};
      sink.locate(place, group);
      sink.consume(producer.normalize(chunks[j], weights[j], place, inverse_rms), place, group, global_scale);
    });
  }
}

// `group_size` is a norm's small group: N times a power of two.
template <int N, bool SharesScale, class Producer, class Sink>
bool launch_rows(const Source& source, const Sink& sink, Runtime& runtime, int64_t segment_size,
                 int64_t group_size = N) {
  using Mask = MaskFor<Producer, Sink>;
  constexpr int kChunks = kValuesPerThread<typename Producer::T> / N;
  auto* kernel = row_kernel<N, kChunks, true, SharesScale, Producer, Sink, Mask>;
  if (!is_regular(source, sink, N, segment_size, N)) {
    if constexpr (kHasIrregularKernel<Producer, Sink>)
      kernel = row_kernel<N, kChunks, false, SharesScale, Producer, Sink, Mask>;
    else
      return false;
  }
  RowGrid grid;
  grid.has_mask = source.mask.is_present();
  grid.per_row = at_least<int64_t>(ceil_div(source.cols, segment_size), 1);
  grid.by_per_row = Divider64(grid.per_row);
  grid.segments = source.rows * grid.per_row;
  grid.size = static_cast<int>(segment_size);
  grid.last_size = static_cast<int>(source.cols - (grid.per_row - 1) * segment_size);
  grid.group_lanes_log2 = ceil_log2(group_size / N);
  grid.last_group = static_cast<int>(ceil_div(source.cols, group_size) - 1);

  const int64_t chunks = ceil_div(segment_size, N);
  int64_t per_thread =
      clamp<int64_t>(ceil_div(grid.segments * chunks, tuning::kSpreadRowThreads), 1, kChunks);
  per_thread = at_least(per_thread, ceil_div(chunks, kMostThreads));
  int64_t lanes = at_least(ceil_div(chunks, per_thread), group_size / N);
  lanes = lanes <= kWarpSize ? int64_t{1} << ceil_log2(lanes) : round_up(lanes, kWarpSize);
  grid.chunks = static_cast<int>(ceil_div(chunks, lanes));
  const dim3 threads(lanes, lanes <= kWarpSize ? tuning::kNarrowRowThreads / lanes : 1);
  const int64_t blocks =
      grid.padding.append(sink, source.rows, ceil_div(grid.segments, threads.y), threads.x * threads.y);
  launch(runtime, kernel, blocks, threads, grid, Producer(source), sink, Mask(source.mask));
  return true;
}

// A group that is longer than its row is the row.
inline int64_t group_size_of(const Source& source, const Quantization& job) {
  return clamp<int64_t>(job.tiling.tile_cols, 1, at_least<int64_t>(source.cols, 1));
}

// Quantizes groups of any size that fits a block, and says whether they did.
template <class Producer, class Format>
bool try_groups_of_any_size(const Source& source, const Quantization& job, Runtime& runtime) {
  constexpr int N = Producer::kQuantizedChunk;
  const int64_t size = group_size_of(source, job);
  if (size <= kLargestSmallGroup<N>)
    return launch_chunks<N, Producer>(source, Quantize<Format>(job), runtime, size);
  return size <= kLongestRow<typename Producer::T> &&
         launch_rows<N, true, Producer>(source, Quantize<Format>(job), runtime, size);
}

template <class Producer, class Format>
bool try_groups(const Source& source, const Quantization& job, Runtime& runtime) {
  if constexpr (Format::kGroupSize != 0) {
    using Usual = Quantize<Format, true>;
    if (Usual::fits(job) &&
        launch_chunks<Producer::kQuantizedChunk, Producer>(source, Usual(job), runtime, Format::kGroupSize))
      return true;
  }
  if constexpr (Format::kHasAnyGroupSize)
    return try_groups_of_any_size<Producer, Format>(source, job, runtime);
  else
    return false;
}

template <class Producer>
bool try_named_formats(const Source& source, const Quantization& job, Runtime& runtime) {
  bool is_done = false;
  select(NamedFormats{}, job.format,
         [&]<class Format>(Format) { is_done = try_groups<Producer, Format>(source, job, runtime); });
  return is_done;
}

}  // namespace quantops::cuda
