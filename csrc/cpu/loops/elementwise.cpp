// The two sinks that need no reduction.
#include <cstring>

#include "cpu/loops/convert.h"
#include "cpu/loops/parallel.h"
#include "cpu/loops/producers.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

constexpr int64_t kSpanWidth = 16 * kBlock;

}  // namespace

void store(const Source& source, Rows output, Runtime& runtime) {
  const int64_t width = needs_whole_rows(source) ? source.cols : kSpanWidth;
  const auto store_span = [&](Span span) {
    char* row = output.data + span.row * output.stride;
    if (source.mask.skips(span.row)) {
      const int size = bytes_of(source.dtype);
      if (source.mask.fills) std::memset(row + span.begin * size, 0, (span.end - span.begin) * size);
      return;
    }
    const RowProducer producer(source, span.row);
    for_each_block(span, [&](int64_t col, int64_t count) {
      float values[kBlock];
      producer.produce(col, count, values);
      narrow(source.dtype, values, count, row, col);
    });
  };
  for_each_span(runtime, source, width, [&] { return store_span; });
}

void quantize_static(const Source& source, const StaticQuantization& job, Runtime& runtime) {
  const bool is_integer = job.element == DType::kInt8 || job.element == DType::kUInt8;
  const auto quantize_span = [&](Span span) {
    const RowProducer producer(source, span.row);
    for_each_block(span, [&](int64_t col, int64_t count) {
      float values[kBlock], other[kBlock];
      producer.produce_rounded(col, count, values);
      widen(job.scale, span.row, col, count, other);
      for (int64_t i = 0; i < count; ++i) values[i] /= other[i];
      if (is_integer) {
        widen(job.offset, span.row, col, count, other);
        for (int64_t i = 0; i < count; ++i) values[i] = add_offset(zero_if_nan(values[i]), other[i]);
      }
      narrow(job.element, values, count, job.codes.data + span.row * job.codes.stride, col);
    });
  };
  for_each_span(runtime, source, kSpanWidth, [&] { return quantize_span; });
}

}  // namespace quantops::cpu::QUANTOPS_ISA
