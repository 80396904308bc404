// Produces a source's values, one row at a time.
#pragma once

#include "cpu/loops/loops.h"

namespace quantops::cpu::QUANTOPS_ISA {

// A norm must have each row to itself, because starting one writes all of `sum`.
inline bool needs_whole_rows(const Source& source) {
  return source.producer == Producer::kRmsNorm || source.producer == Producer::kAddRmsNorm;
}

class RowProducer {
 public:
  RowProducer(const Source& source, int64_t row);

  // At most a block of values, not yet rounded to the source's dtype.
  void produce(int64_t col, int64_t count, float* values) const;
  void produce_rounded(int64_t col, int64_t count, float* values) const;

 private:
  void start_norm();
  template <class Function>
  void gate(int64_t col, int64_t count, float* values) const;
  void add_gated(int64_t col, int64_t count, float* values) const;
  void dequantize(int64_t col, int64_t count, float* values) const;

  const Source& source_;
  int64_t row_;
  const char* x_;
  float inverse_rms_ = 0;
};

}  // namespace quantops::cpu::QUANTOPS_ISA
