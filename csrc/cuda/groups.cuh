// Picks the kernel shape for groups that lie within a row.
#pragma once

#include "cuda/kernels.h"
#include "cuda/shapes/rows.cuh"

namespace quantops::cuda {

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
