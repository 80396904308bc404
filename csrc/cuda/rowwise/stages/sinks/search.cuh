// FP4 groups whose scale is the best of several candidates.
#pragma once

#include "cuda/primitives/sums.cuh"
#include "cuda/rowwise/stages/sinks/quantize.cuh"
#include "cuda/rowwise/stages/sinks/weights.cuh"
#include "quantops/scale_search.h"

namespace quantops::cuda {

template <class Format, class Rows, class Weights>
struct SearchedGroups : DefaultGroups<Format, Rows> {
  Weights importance;

  explicit SearchedGroups(const Job& job)
      : DefaultGroups<Format, Rows>(job), importance(std::get<sinks::Quantize>(job.sink)) {}

  template <class T, int N>
  __device__ __forceinline__ void consume(const Chunk<T, N>& chunk, auto place, Group group,
                                          float global_scale) const {
    using Choices = Candidates<typename Format::Rule>;
    constexpr int kLanes = Format::kGroupSize / N;
    const Floats<N> weights = importance.template of_group<N>(place, kLanes);
    const Range range = merge_lanes<false>(range_of<false>(chunk), kLanes);
    const uint32_t first = first_candidate(range, global_scale);
    const float unit = Choices::unit(first, global_scale);
    Floats<N> magnitudes = chunk.widen();
    for (float& each : magnitudes.at) each = fabsf(each) * unit;

    const auto error_of = [&](uint32_t stored) {
      const auto candidate = Candidate::of<Divisor>(Choices::in_units(stored, first));
      float runs[N / kSearchRun] = {};
      for (int i = 0; i < N; ++i)
        runs[i / kSearchRun] = candidate.add_error(runs[i / kSearchRun], magnitudes.at[i], weights.at[i]);
      return sum_lanes(sum_in_order<N / kSearchRun>(runs), kLanes);
    };
    const Search search = this->choice.options.search;
    uint32_t best = first;
    float least = error_of(first);
#pragma unroll 1
    for (int number = 1; number < Choices::count(search); ++number) {
      const uint32_t stored = Choices::other(number, first, range, global_scale, search);
      if (const float error = error_of(stored); error < least) least = error, best = stored;
    }

    if constexpr (kHasFastPath) {
      if (__builtin_expect(this->choice.takes_fast_path(range, global_scale), 1)) {
        const Scale scale = Choices::template scale<Divisor>(best, global_scale);
        Encoder<Format>::by_reciprocal(chunk, scale.value, 0)
            .zero_unless(scale.is_usable)
            .store(this->codes, place);
        return this->write_scale(place.row, group, scale);
      }
    }
    const Scale scale = Choices::scale(Choices::applies(first, global_scale) ? best : first, global_scale);
    if constexpr (kHasFastPath) {
      this->write_scale(place.row, group, scale);
      Encoder<Format>::by_true_division(chunk, scale, this->choice.options).store(this->codes, place);
    } else {
      this->write_codes(chunk, place, scale, range);
      this->write_scale(place.row, group, scale);
    }
  }

 private:
  static constexpr bool kHasFastPath = decltype(SearchedGroups::choice)::kHasFastPath;

  __device__ __forceinline__ uint32_t first_candidate(Range range, float global_scale) const {
    if constexpr (kHasFastPath) {
      if (__builtin_expect(this->choice.takes_fast_path(range, global_scale), 1))
        return this->choice.choose_fast(range, global_scale).stored;
    }
    return this->scale_of(range, global_scale).stored;
  }
};

}  // namespace quantops::cuda
