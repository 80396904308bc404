// A router's scores and their order. Every device runs these steps, so that all pick the same experts.
#pragma once

#include "quantops/routing.h"

namespace quantops {

// Term i of a sum goes to partial sum i % 32. Then the upper half of those is added to the lower, five times.
inline constexpr int kPartialSums = 32;

// For x <= 0, or NaN. It is within two ulps, and underflows gradually.
QUANTOPS_INLINE float exp_of_negative(float x) {
  constexpr float kRounder = 0x1.8p23f + 127 + 64;  // leaves the exponent of 2^(n + 64) in the sum's low bits
  x = at_least(x, -110.0f);
  const float rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  // ln 2 comes in two parts, and the product with the first is exact.
  const float rest = x - n * 0x1.62E4p-1f - n * 0x1.7F7D1Cp-20f;
  float series = 1.0f / 5040;
  series = series * rest + 1.0f / 720;
  series = series * rest + 1.0f / 120;
  series = series * rest + 1.0f / 24;
  series = series * rest + 1.0f / 6;
  series = series * rest + 0.5f;
  series = series * rest + 1.0f;
  return (series * rest + 1.0f) * from_bits(to_bits(rounded) << 23) * 0x1p-64f;
}

// Turns the logits of one token into scores.
struct Scorer {
  Score score;
  float largest = 0, total = 1;  // for softmax: the largest logit, and the sum of the terms

  QUANTOPS_INLINE float term(float logit) const { return exp_of_negative(logit - largest); }

  QUANTOPS_INLINE float operator()(float logit) const {
    const bool is_softmax = score == Score::kSoftmax;
    const float power = exp_of_negative(is_softmax ? logit - largest : -__builtin_fabsf(logit));
    return (is_softmax || logit < 0 ? power : 1.0f) / (is_softmax ? total : 1.0f + power);
  }
};

// Below every value's key. It stands for an expert that is taken, or does not exist.
inline constexpr uint32_t kNoKey = 0;

// An integer in the order of the values, with NaN the least and both zeros equal.
QUANTOPS_INLINE uint32_t sort_key(float value) {
  const uint32_t bits = to_bits(value + 0.0f);
  return value != value ? kNoKey + 1 : bits >> 31 ? ~bits : bits | 0x80000000;
}

}  // namespace quantops
