// The Hadamard transform of blocks of a row: butterflies at distances 1, 2, 4 and so on, and one factor.
#pragma once

#include <cmath>

namespace quantops::transforms {

struct Hadamard {
  static constexpr int kSmallest = 16, kLargest = 128;

  int size = 0;  // 0 for none

  float factor() const { return static_cast<float>(1 / std::sqrt(size == 0 ? 1.0 : size)); }
};

}  // namespace quantops::transforms
