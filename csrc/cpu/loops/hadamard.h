// The Hadamard transform of whole blocks of floats, in place.
#pragma once

#include "cpu/loops/vectors.h"

namespace quantops::cpu::QUANTOPS_ISA {

// The results are not yet rounded.
inline void rotate(float* values, int64_t count, transforms::Hadamard hadamard) {
  static_assert(kLanes <= transforms::Hadamard::kSmallest);
  const Words lanes = from_lanes<Words>([](int lane) { return lane; });
  for (int64_t i = 0; i < count; i += kLanes) {
    Floats vector = load(values + i, kWhole);
#pragma GCC unroll 4
    for (uint32_t distance = 1; distance < kLanes; distance *= 2)
      vector = __builtin_shuffle(vector, lanes ^ distance) + ((lanes & distance) != 0 ? -vector : vector);
    save(values + i, kWhole, vector);
  }
  for (int distance = kLanes; distance < hadamard.size; distance *= 2) {
    for (int64_t i = 0; i < count; i += kLanes) {
      if (i & distance) continue;
      const Floats a = load(values + i, kWhole), b = load(values + i + distance, kWhole);
      save(values + i, kWhole, a + b), save(values + i + distance, kWhole, a - b);
    }
  }
  const float factor = hadamard.factor();
  for (int64_t i = 0; i < count; ++i) values[i] *= factor;
}

}  // namespace quantops::cpu::QUANTOPS_ISA
