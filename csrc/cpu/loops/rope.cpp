// Rotates each row between its producer and its store.
#include <vector>

#include "cpu/loops/convert.h"
#include "cpu/loops/parallel.h"
#include "cpu/loops/producers.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

template <int Step>
void rotate_pairs(float* __restrict first, float* __restrict second, const float* __restrict cos,
                  const float* __restrict sin, int64_t pairs) {
  for (int64_t i = 0; i < pairs; ++i)
    transforms::Rope::rotate(first[Step * i], second[Step * i], cos[i], sin[i]);
}

}  // namespace

void store_rotated(const Job& job, const transforms::Rope& rope, const sinks::Store& sink, Runtime& runtime) {
  parallel_for(runtime, job.rows, job.cols, [&](int64_t begin, int64_t end) {
    std::vector<float> values(job.cols), cos(rope.pairs), sin(rope.pairs);
    std::optional<int64_t> widened;  // the heads of a token share their angles
    for (int64_t row = begin; row < end; ++row) {
      const int64_t token = row / rope.heads;
      if (const int64_t table_row = rope.table_row(token, rope.positions.rows.at(token));
          table_row != widened) {
        widened = table_row;
        if (table_row < 0) {
          cos.assign(rope.pairs, from_bits(kNanBits));
        } else {
          widen(rope.cos, table_row, 0, rope.pairs, cos.data());
          widen(rope.sin, table_row, 0, rope.pairs, sin.data());
        }
      }
      const RowProducer producer(job, row);
      float* first = values.data();
      for_each_block({row, 0, job.cols},
                     [&](int64_t col, int64_t count) { producer.produce(col, count, first + col); });
      if (rope.is_interleaved)
        rotate_pairs<2>(first, first + 1, cos.data(), sin.data(), rope.pairs);
      else
        rotate_pairs<1>(first, first + rope.pairs, cos.data(), sin.data(), rope.pairs);
      narrow(job.dtype, first, job.cols, sink.output.at(row), 0);
    }
  });
}

}  // namespace quantops::cpu::QUANTOPS_ISA
