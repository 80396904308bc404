// Tries the candidate scales of FP4 groups, with a group on each lane.
#pragma once

#include "cpu/loops/vectors.h"
#include "quantops/scale_search.h"

namespace quantops::cpu::QUANTOPS_ISA {

// Each lane has the weights of one group.
template <int Size>
void make_relative(Floats (&weights)[Size]) {
  Words ranks = {};
  for (const Floats each : weights)
    ranks = from_lanes<Words>([&](int lane) { return at_least(ranks[lane], Importance::rank(each[lane])); });
  const Floats units = from_lanes<Floats>([&](int lane) { return Importance::of(ranks[lane]).unit; });
  const Floats inverses = from_lanes<Floats>([&](int lane) { return Importance::of(ranks[lane]).inverse; });
  for (Floats& each : weights) {
    const Floats given = each;
    each = from_lanes<Floats>([&](int lane) {
      return Importance{units[lane], inverses[lane], Importance::applies_to(ranks[lane])}.relative(
          given[lane]);
    });
  }
}

// For at most kLanes groups of `size` values, replaces the default rule's bytes in `stored` with the best.
template <class Format, bool IsWeighted>
[[gnu::noinline]] void search_scales(const float* values, const float* importance, int64_t groups,
                                     int64_t size, Words amaxes, float global, Search search,
                                     uint32_t* stored) {
  using Choices = Candidates<typename Format::Rule>;
  constexpr int kSize = Format::kGroupSize, kRuns = kSize / kSearchRun;
  const Words first = from_lanes<Words>([&](int lane) { return lane < groups ? stored[lane] : 0; });
  Floats magnitudes[kSize] = {};
  for (int64_t g = 0; g < groups; ++g) {
    const float unit = Choices::unit(stored[g], global);
    for (int64_t i = 0; i < size; ++i) magnitudes[i][g] = __builtin_fabsf(values[g * size + i]) * unit;
  }

  Floats weights[IsWeighted ? kSize : 1] = {};
  if constexpr (IsWeighted) {
    for (int64_t g = 0; g < groups; ++g) {
      for (int64_t i = 0; i < size; ++i) weights[i][g] = importance[g * size + i];
    }
    make_relative(weights);
  }

  Words best = first;
  Floats least = {};
  for (int number = 0; number < Choices::count(search); ++number) {
    const Words tried = number == 0 ? first : from_lanes<Words>([&](int lane) {
      return Choices::other(number, first[lane], {amaxes[lane]}, global, search);
    });
    const auto candidate = [&](int lane) {
      return Candidate::of<TrueDivision>(Choices::in_units(tried[lane], first[lane]));
    };
    const Floats scales = from_lanes<Floats>([&](int lane) { return candidate(lane).scale; });
    const Floats inverses = from_lanes<Floats>([&](int lane) { return candidate(lane).inverse; });
    Floats runs[kRuns] = {};
    for (int i = 0; i < kSearchRun; ++i) {
      for (int run = 0; run < kRuns; ++run) {
        const Floats sums = runs[run], each = magnitudes[run * kSearchRun + i];
        const Floats of_each = weights[IsWeighted ? run * kSearchRun + i : 0];
        runs[run] = from_lanes<Floats>([&](int lane) {
          const float weight = IsWeighted ? of_each[lane] : 1.0f;
          return Candidate{scales[lane], inverses[lane]}.add_error(sums[lane], each[lane], weight);
        });
      }
    }
    for (int left = kRuns / 2; left > 0; left /= 2) {
      for (int run = 0; run < left; ++run) runs[run] = runs[2 * run] + runs[2 * run + 1];
    }
    if (number == 0) least = runs[0];
    best = runs[0] < least ? tried : best;
    least = runs[0] < least ? runs[0] : least;
  }
  for (int64_t g = 0; g < groups; ++g) {
    if (Choices::applies(stored[g], global)) stored[g] = best[g];
  }
}

}  // namespace quantops::cpu::QUANTOPS_ISA
