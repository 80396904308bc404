// Quantizes groups that lie within a row, producing each value once.
#include <cstring>
#include <memory>

#include "cpu/loops/convert.h"
#include "cpu/loops/groups.h"
#include "cpu/loops/parallel.h"
#include "cpu/loops/producers.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

constexpr int64_t kLongestBufferedGroup = 1 << 17;
constexpr int64_t kGroupsAtOnce = 64;

template <class Format>
class SpanQuantizer {
 public:
  SpanQuantizer(const Source& source, const Quantization& job, int64_t group_size, int64_t step)
      : source_(source), job_(job), group_size_(group_size), step_(step), buffer_(new float[step]) {}

  void operator()(Span span) {
    if (source_.mask.skips(span.row)) return skip(span);
    const RowProducer producer(source_, span.row);
    if (source_.cols == 0) return quantize_groups(span.row, 0, 1, int64_t{0}, nullptr);
    for_each_block(
        span, [&](int64_t col, int64_t count) { quantize(producer, span.row, col, count); }, step_);
  }

 private:
  using Element = typename Format::Element;

  void quantize(const RowProducer& producer, int64_t row, int64_t first_col, int64_t count) {
    float* values = buffer_.get();
    for_each_block({row, 0, count}, [&](int64_t i, int64_t length) {
      producer.produce_rounded(first_col + i, length, values + i);
    });
    const int64_t first = first_col / group_size_, whole = count / group_size_, rest = count % group_size_;
    // The usual sizes as constants, so that their short loops unroll.
    if (group_size_ == 16)
      quantize_groups(row, first, whole, std::integral_constant<int64_t, 16>{}, values);
    else if (group_size_ == 32)
      quantize_groups(row, first, whole, std::integral_constant<int64_t, 32>{}, values);
    else
      quantize_groups(row, first, whole, group_size_, values);
    if (rest != 0) quantize_groups(row, first + whole, 1, rest, values + count - rest);
    if constexpr (Format::kHasCodes) {
      apply_clamp(values, count, job_.options);
      narrow(Element::kId, values, count, job_.codes.data + row * job_.codes.stride, first_col);
    }
  }

  // Each step is a loop of its own, so that no group waits for another's divisions.
  template <class Size>
  void quantize_groups(int64_t row, int64_t first, int64_t groups, Size size,
                       float* __restrict values) const {
    const Quantization job = job_;  // a local copy is not reloaded after every byte stored
    const float global = job.global_scale.at(row);
    uint32_t above[kGroupsAtOnce], below[kGroupsAtOnce];
    Scales<kGroupsAtOnce> scales;
    for (int64_t g = 0; g < groups; ++g) {
      const Range range = range_of<Format>(values + g * size, size);
      above[g] = range.above, below[g] = range.below;
    }
    for (int64_t g = 0; g < groups; ++g) {
      scales.set(g, Format::scale({above[g], Format::Rule::kHasOffset ? below[g] : 0}, job.options, global));
    }
    for (int64_t g = 0; g < groups; ++g) store_scale<Format>(job, row, first + g, scales[g]);
    if constexpr (Format::kHasCodes) {
      for (int64_t g = 0; g < groups; ++g) apply_scale<Format>(values + g * size, size, scales[g]);
    }
  }

  void skip(Span span) const {
    const int64_t end = span.end == source_.cols ? job_.scales.groups : span.end / group_size_;
    for (int64_t group = span.begin / group_size_; group < end; ++group) {
      job_.scales.store_skipped(span.row, group, source_.mask);
    }
    if (Format::kHasCodes && source_.mask.fills && span.end > span.begin) {
      std::memset(job_.codes.at<Element>(span.row, span.begin), 0,
                  byte_offset<Element>(span.end - span.begin));
    }
  }

  const Source& source_;
  const Quantization& job_;
  int64_t group_size_;
  int64_t step_;
  std::unique_ptr<float[]> buffer_;
};

}  // namespace

void quantize(const Source& source, const Quantization& job, Runtime& runtime) {
  const int64_t group_size = clamp<int64_t>(job.tiling.tile_cols, 1, at_least<int64_t>(source.cols, 1));
  const bool is_plain = source.producer == Producer::kLoad && !source.mask.is_present();
  if (job.tiling.tile_rows > 1 || (is_plain && group_size > kLongestBufferedGroup)) {
    return quantize_in_two_passes(source, job, runtime);
  }
  select(AllFormats{}, job.format, [&]<class Format>(Format) {
    // Four-bit codes of odd groups share bytes, so groups are taken in pairs.
    const int64_t together = Format::Element::kBits == 4 && group_size % 2 != 0 ? 2 : 1;
    const int64_t step =
        group_size * round_up(clamp<int64_t>(kBlock / group_size, 1, kGroupsAtOnce), together);
    const int64_t width = needs_whole_rows(source) ? at_least(source.cols, step) : round_up(8 * kBlock, step);
    for_each_span(runtime, source, width,
                  [&] { return SpanQuantizer<Format>(source, job, group_size, step); });
  });
  const SwizzlePadding padding(job.scales, source.rows);
  for (int64_t piece = 0; piece < padding.pieces; ++piece) padding.clear(piece);
}

}  // namespace quantops::cpu::QUANTOPS_ISA
