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

  // At most a block of values, rounded to the source's dtype.
  void produce(int64_t col, int64_t count, float* values) const;
  // The same values, stored as that dtype.
  void store(int64_t col, int64_t count, char* row) const;

 private:
  template <class Type>
  void start_norm();
  // These call sink(index, lanes, values) on each vector, before rounding.
  template <class Type, class Sink>
  void compute(int64_t col, int64_t count, Sink sink) const;
  template <class Type, class Function, class Sink>
  void gate(int64_t col, int64_t count, Sink sink) const;
  template <class Type, class Sink>
  void add_gated(int64_t col, int64_t count, Sink sink) const;
  // Calls body(stream) with the source's `factor`, in `Type` or float32.
  template <class Type, class Body>
  void with_factor(int64_t col, int64_t count, Body body) const;
  void dequantize(int64_t col, int64_t count, float* values) const;
  void dequantize_static(int64_t col, int64_t count, float* values) const;

  const Source& source_;
  int64_t row_;
  char* x_;
  float inverse_rms_ = 0;
};

}  // namespace quantops::cpu::QUANTOPS_ISA
