// Produces a job's values, one row at a time.
#pragma once

#include "cpu/loops/loops.h"

namespace quantops::cpu::QUANTOPS_ISA {

// How many columns of a row one thread takes. A norm must have each row to itself, because starting one
// writes all of `sum`.
inline int64_t run_width(const Job& job, int64_t preferred) {
  return std::holds_alternative<producers::Norm>(job.producer) ? at_least(job.cols, preferred) : preferred;
}

struct RowStatistics {
  float mean = 0, inverse_deviation = 0;
};

class RowProducer {
 public:
  // Works out the row's statistics, if its producer has any.
  RowProducer(const Job& job, int64_t row);

  RowStatistics statistics() const { return statistics_; }

  // At most a block of values, after the job's Hadamard transform and rounded to the job's dtype.
  void produce(int64_t col, int64_t count, float* values) const;
  // The same values, stored as that dtype.
  void store(int64_t col, int64_t count, char* row) const;

 private:
  void produce_unrotated(int64_t col, int64_t count, float* values) const;

  const Job& job_;
  int64_t row_;
  RowStatistics statistics_;
};

}  // namespace quantops::cpu::QUANTOPS_ISA
