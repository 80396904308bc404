// The two sinks that need no reduction.
#include <cstring>

#include "cpu/loops/convert.h"
#include "cpu/loops/decode.h"
#include "cpu/loops/parallel.h"
#include "cpu/loops/producers.h"
#include "cpu/loops/vectors.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

constexpr int64_t kRunWidth = 16 * kBlock;

template <class Element>
void quantize_static_run(const Job& job, const sinks::QuantizeStatic& sink, Run run) {
  if (job.mask.skips(run.row)) {
    if (job.mask.fills) std::memset(sink.codes.at<Element>(run.row, run.begin), 0, run.end - run.begin);
    return;
  }
  const RowProducer producer(job, run.row);
  Block values, scales, zero_points;
  for_each_block(run, [&](int64_t col, int64_t count) {
    producer.produce(col, count, values);
    const auto refresh = [&](const Broadcast& operand, float* block) {
      if (operand.is_per_column || col == run.begin) widen(operand, run.row, col, count, block);
    };
    refresh(sink.scale, scales);
    if constexpr (kIsInteger<Element>) refresh(sink.zero_point, zero_points);
    const Stream<Element> codes(sink.codes.at(run.row), col);
    for_each_vector(count, [&, codes](int64_t i, auto lanes) {
      Floats quotients = load(values + i, lanes) / load(scales + i, lanes);
      if constexpr (kIsInteger<Element>) {
        const Floats zero_point = load(zero_points + i, lanes);
        quotients = from_lanes<Floats>(
            [&](int lane) { return add_zero_point(zero_if_nan(quotients[lane]), zero_point[lane]); });
      }
      codes.write(i, lanes, quotients);
    });
  });
}

}  // namespace

void store(const Job& job, const sinks::Store& sink, Runtime& runtime) {
  if (try_decode(job, sink, runtime)) return;
  const auto store_run = [&](Run run) {
    char* row = sink.output.at(run.row);
    if (job.mask.skips(run.row)) {
      const int size = bytes_of(job.dtype);
      if (job.mask.fills) std::memset(row + run.begin * size, 0, (run.end - run.begin) * size);
      return;
    }
    const RowProducer producer(job, run.row);
    for_each_block(run, [&](int64_t col, int64_t count) { producer.store(col, count, row); });
  };
  for_each_run(runtime, job, run_width(job, kRunWidth), [&] { return store_run; });
}

void quantize_static(const Job& job, const sinks::QuantizeStatic& sink, Runtime& runtime) {
  if (sink.scale_copy != nullptr) widen(sink.scale, 0, 0, 1, sink.scale_copy);
  select(ByteElements{}, sink.element, [&]<class Element>(Element) {
    const auto quantize_run = [&](Run run) { quantize_static_run<Element>(job, sink, run); };
    for_each_run(runtime, job, run_width(job, kRunWidth), [&] { return quantize_run; });
  });
}

}  // namespace quantops::cpu::QUANTOPS_ISA
