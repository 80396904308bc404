// The two sinks that need no reduction.
#include <cstring>

#include "cpu/loops/convert.h"
#include "cpu/loops/parallel.h"
#include "cpu/loops/producers.h"
#include "cpu/loops/vectors.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

constexpr int64_t kSpanWidth = 16 * kBlock;

template <class Element>
void quantize_static_span(const Source& source, const StaticQuantization& job, Span span) {
  const RowProducer producer(source, span.row);
  Block values, scales, offsets;
  for_each_block(span, [&](int64_t col, int64_t count) {
    producer.produce(col, count, values);
    const auto refresh = [&](const Broadcast& operand, float* block) {
      if (operand.is_per_column || col == span.begin) widen(operand, span.row, col, count, block);
    };
    refresh(job.scale, scales);
    if constexpr (kIsInteger<Element>) refresh(job.offset, offsets);
    const Stream<Element> codes(job.codes.at<Element>(span.row, 0), col);
    for_each_vector(count, [&, codes](int64_t i, auto lanes) {
      Floats quotients = load(values + i, lanes) / load(scales + i, lanes);
      if constexpr (kIsInteger<Element>) {
        const Floats offset = load(offsets + i, lanes);
        quotients = from_lanes<Floats>(
            [&](int lane) { return add_offset(zero_if_nan(quotients[lane]), offset[lane]); });
      }
      codes.write(i, lanes, quotients);
    });
  });
}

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
    for_each_block(span, [&](int64_t col, int64_t count) { producer.store(col, count, row); });
  };
  for_each_span(runtime, source, width, [&] { return store_span; });
}

void quantize_static(const Source& source, const StaticQuantization& job, Runtime& runtime) {
  select(ByteElements{}, job.element, [&]<class Element>(Element) {
    const auto quantize_span = [&](Span span) { quantize_static_span<Element>(source, job, span); };
    for_each_span(runtime, source, kSpanWidth, [&] { return quantize_span; });
  });
}

}  // namespace quantops::cpu::QUANTOPS_ISA
