// Tries the candidate scales of an INT4 group, with a candidate on each lane.
#pragma once

#include "cpu/loops/vectors.h"
#include "quantops/int4_search.h"

namespace quantops::cpu::QUANTOPS_ISA {

// The squared error of a group under each lane's scale, which is in the search's unit.
inline Floats int4_errors(const float* values, auto weight_of, int64_t size, float unit, Floats scales) {
  const Floats inverses =
      from_lanes<Floats>([&](int lane) { return Int4Candidate::of(scales[lane]).inverse; });
  const int64_t runs = ceil_div(size, kSearchRun);
  Floats sums[Int4Search::kSums];
  sums[0] = Floats{};
  for (int64_t run = 0; run < runs; ++run) {
    Floats sum = {};
    for (int64_t i = run * kSearchRun; i < at_most((run + 1) * kSearchRun, size); ++i) {
      const float value = values[i] * unit, weight = weight_of(i);
      sum = from_lanes<Floats>([&](int lane) {
        return Int4Candidate{scales[lane], inverses[lane]}.add_error(sum[lane], value, weight);
      });
    }
    Floats& total = sums[run % Int4Search::kSums];
    total = run < Int4Search::kSums ? sum : total + sum;
  }
  const int64_t used = at_most<int64_t>(runs, Int4Search::kSums);
  for (int distance = 1; distance < used; distance *= 2) {
    for (int i = 0; i + distance < used; i += 2 * distance) sums[i] += sums[i + distance];
  }
  return sums[0];
}

// `weights` may be null.
[[gnu::noinline]] inline Scale search_int4_scale(const float* values, const float* weights, int64_t size,
                                                 Range range, DType dtype) {
  constexpr int kCount = Int4Search::kCandidates, kPadded = round_up(kCount, kLanes);
  if (!range.is_finite()) return Int4Search::scale(0, range, dtype);
  const float unit = Int4Search::unit(range, dtype);
  float scales[kPadded], errors[kPadded];
  for (int j = 0; j < kPadded; ++j)
    scales[j] = j < kCount ? Int4Search::scale(j, range, dtype).value * unit : 1.0f;
  const auto try_scales = [&](auto weight_of) {
    for (int j = 0; j < kPadded; j += kLanes)
      save(errors + j, kWhole, int4_errors(values, weight_of, size, unit, load(scales + j, kWhole)));
  };
  if (weights == nullptr) {
    try_scales([](int64_t) { return 1.0f; });
  } else {
    uint32_t rank = 0;
    for (int64_t i = 0; i < size; ++i) rank = at_least(rank, Importance::rank(weights[i]));
    try_scales([&, importance = Importance::of(rank)](int64_t i) { return importance.relative(weights[i]); });
  }
  int best = 0;
  for (int j = 1; j < kCount; ++j) best = errors[j] < errors[best] ? j : best;
  return Int4Search::scale(best, range, dtype);
}

}  // namespace quantops::cpu::QUANTOPS_ISA
