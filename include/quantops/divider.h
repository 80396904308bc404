// Division by a number that the host knows, as a multiplication and a shift.
#pragma once

#include <type_traits>

#include "quantops/bits.h"

namespace quantops {

// Exact for dividends whose top bit is clear.
template <class Word>
class Divider {
 public:
  Divider() = default;

  explicit Divider(Word divisor) : shift_(ceil_log2(divisor)) {
    const Word excess = (Word{1} << shift_) - divisor;
    if (excess != 0) multiplier_ = static_cast<Word>((Wide{excess} << kBits) / divisor + 1);
  }

  QUANTOPS_INLINE Word divide(Word dividend) const { return (high_product(dividend) + dividend) >> shift_; }

 private:
  static constexpr int kBits = 8 * sizeof(Word);
  using Wide = std::conditional_t<kBits == 32, uint64_t, __uint128_t>;

  QUANTOPS_INLINE Word high_product(Word dividend) const {
#if defined(__CUDA_ARCH__)
    if constexpr (kBits == 32)
      return __umulhi(dividend, multiplier_);
    else
      return __umul64hi(dividend, multiplier_);
#else
    return static_cast<Word>(Wide{dividend} * multiplier_ >> kBits);
#endif
  }

  Word multiplier_ = 0;
  int shift_ = 0;
};

using Divider32 = Divider<uint32_t>;
using Divider64 = Divider<uint64_t>;

}  // namespace quantops
