// RMS norms, stored or quantized.
#include <bit>

#include "cuda/kernels.h"
#include "cuda/producers.cuh"
#include "cuda/shapes/rows.cuh"

namespace quantops::cuda {
namespace {

// A block reads a row that is too long for its registers twice. Each thread reads back only what it wrote.
template <class T, bool Adds>
__global__ void __launch_bounds__(kMostThreads)
    long_norm_kernel(RmsNorm<T, Adds> norm, Rows output, int64_t cols, NextKernel next) {
  constexpr int N = 8;
  const int64_t row = blockIdx.x, first = threadIdx.x * N, step = kMostThreads * N;
  wait_for_earlier_kernels(next);
  double total = 0;
  for (int64_t col = first; col < cols; col += step) {
    const Place<false> place = {row, col, count_before<N>(cols, col)};
    total += sum_of_squares(norm.compute(norm.template fetch<N>(place), place));
  }
  float sums[1] = {static_cast<float>(total)};
  const float inverse_rms = norm.inverse_rms(sum_block(sums));
  for (int64_t col = first; col < cols; col += step) {
    const Place<false> place = {row, col, count_before<N>(cols, col)};
    norm.normalize(Chunk<T, N>::load(Adds ? norm.sum : norm.x, place), norm.template load_weights<N>(place),
                   inverse_rms)
        .store(output, place);
  }
}

template <class Visitor>
void select_norm(const Source& source, Visitor visit) {
  select(FloatTypes{}, source.dtype, [&]<class T>(T) {
    if (source.producer == Producer::kAddRmsNorm)
      visit(RmsNorm<T, true>(source));
    else
      visit(RmsNorm<T, false>(source));
  });
}

template <class Norm, class Format>
bool try_format(const Source& source, const Quantization& job, Runtime& runtime) {
  constexpr int N = Norm::kQuantizedChunk;
  const int64_t size = job.tiling.tile_cols;
  if (source.cols == 0 || source.cols > kLongestRow<typename Norm::T>) return false;
  using Usual = Quantize<Format, true>;
  if (Usual::fits(job)) return launch_rows<N, false, Norm>(source, Usual(job), runtime, source.cols, size);
  if constexpr (Format::kHasAnyGroupSize) {
    const Quantize<Format> sink(job);
    if (size >= source.cols) return launch_rows<N, true, Norm>(source, sink, runtime, source.cols);
    if (size >= N && size <= kLargestSmallGroup<N> && std::has_single_bit(static_cast<uint64_t>(size))) {
      return launch_rows<N, false, Norm>(source, sink, runtime, source.cols, size);
    }
  }
  return false;
}

}  // namespace

void store_norm(const Source& source, Rows output, Runtime& runtime) {
  select_norm(source, [&]<class T, bool Adds>(const RmsNorm<T, Adds>& norm) {
    if (source.cols > kLongestRow<T>) {
      launch(runtime, long_norm_kernel<T, Adds>, source.rows, kMostThreads, norm, output, source.cols,
             NextKernel::anyones());
    } else {
      launch_rows<RmsNorm<T, Adds>::kStoredChunk, false, RmsNorm<T, Adds>>(source, Store<T>{{}, output},
                                                                           runtime, source.cols);
    }
  });
}

bool try_quantize_norm(const Source& source, const Quantization& job, Runtime& runtime) {
  bool is_done = false;
  select_norm(source, [&]<class Norm>(const Norm&) {
    select(NamedFormats{}, job.format,
           [&]<class Format>(Format) { is_done = try_format<Norm, Format>(source, job, runtime); });
  });
  return is_done;
}

}  // namespace quantops::cuda
