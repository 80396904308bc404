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

struct AlignedDelete {
  void operator()(float* buffer) const { operator delete[](buffer, std::align_val_t{kCacheLine}); }
};

// One-byte scales come with short groups, so they are stored in runs where the layout has any.
void store_bytes(const ScaleView view, int64_t row, int64_t first, int64_t count, const uint32_t* stored) {
  char bytes[kGroupsAtOnce];
  for (int64_t g = 0; g < count; ++g) bytes[g] = static_cast<char>(stored[g]);
  int64_t g = 0;
  if (view.packing == Packing::kStrided && view.group_stride == 1) {
    std::memcpy(view.strided_at(row, first), bytes, count);
    return;
  }
  if (view.packing != Packing::kStrided && first % 4 == 0) {
    for (; g + 4 <= count; g += 4) std::memcpy(view.at(row, first + g), bytes + g, 4);
  }
  for (; g < count; ++g) view.store(row, first + g, stored[g]);
}

template <class Format>
class SpanQuantizer {
 public:
  SpanQuantizer(const Source& source, const Quantization& job, int64_t group_size, int64_t step)
      : source_(source),
        job_(job),
        group_size_(group_size),
        step_(step),
        buffer_(new (std::align_val_t{kCacheLine}) float[step]) {}

  void operator()(Span span) {
    if (source_.mask.skips(span.row)) return skip(span);
    const RowProducer producer(source_, span.row);
    if (source_.cols == 0) return quantize_groups(span.row, 0, 1, int64_t{0}, nullptr, false);
    for_each_block(
        span, [&](int64_t col, int64_t count) { quantize(producer, span.row, col, count); }, step_);
  }

 private:
  using Element = typename Format::Element;

  void quantize(const RowProducer& producer, int64_t row, int64_t first_col, int64_t count) {
    float* values = buffer_.get();
    for_each_block({row, 0, count},
                   [&](int64_t i, int64_t length) { producer.produce(first_col + i, length, values + i); });
    const int64_t first = first_col / group_size_, whole = count / group_size_, rest = count % group_size_;
    // Groups of whole vectors go straight to codes. Others are scaled in the buffer, and then cast.
    const bool is_direct = group_size_ % kLanes == 0 && rest % kLanes == 0 && !job_.options.clamps;
    const auto run = [&](int64_t skipped, int64_t groups, auto size) {
      quantize_groups(row, first + skipped, groups, size, values + skipped * group_size_, is_direct);
    };
    // The format's usual size as a constant, so that short loops unroll.
    if (constexpr int64_t kUsual = Format::kGroupSize; kUsual != 0 && group_size_ == kUsual)
      run(0, whole, std::integral_constant<int64_t, kUsual>{});
    else
      run(0, whole, group_size_);
    if (rest != 0) run(whole, 1, rest);
    if (Format::kHasCodes && !is_direct) {
      apply_clamp(values, count, job_.options);
      narrow(Element::kId, values, count, job_.codes.at<Element>(row, 0), first_col);
    }
  }

  // Each step is a loop of its own, so that no group waits for another's divisions.
  template <class Size>
  void quantize_groups(int64_t row, int64_t first, int64_t groups, Size size, float* __restrict values,
                       bool is_direct) const {
    const Ranges<Format, kGroupsAtOnce> ranges(values, groups, size);
    ScaleOptions options = job_.options;
    const float global = job_.global_scale.at(row);
    Scales<Format, kGroupsAtOnce> scales;
    alignas(kCacheLine) uint32_t stored[kGroupsAtOnce];
    const auto find_scales = [&]() __attribute__((always_inline)) {
      for (int64_t g = 0; g < groups; ++g) {
        Scale scale = Format::scale(ranges[g], options, global);  // g++ would keep a const one in memory
        scales.set(g, scale);
        stored[g] = scale.stored;
      }
    };
    // The usual options get a copy of the loop in which they are known, since g++ vectorises no other.
    if (Format::Rule::kHasGlobalScale ? Nvfp4Rule::is_valid(global)
                                      : options.dtype == DType::kF32 && !options.is_power_of_two)
      find_scales();
    else
      find_scales();
    if (bytes_of(job_.scales.dtype) == 1) {
      store_bytes(job_.scales, row, first, groups, stored);
    } else {
      const Quantization job = job_;  // a local copy is not reloaded after every scale stored
      for (int64_t g = 0; g < groups; ++g)
        store_scale<Format>(job, row, first + g, stored[g], scales.offset(g));
    }
    if constexpr (!Format::kHasCodes) return;
    if (!is_direct) {
      for (int64_t g = 0; g < groups; ++g) {
        for (int64_t i = g * size; i < (g + 1) * size; ++i) values[i] = scales.apply(g, values[i]);
      }
      return;
    }
    const Stream<Element> codes(job_.codes.at<Element>(row, 0), first * group_size_);
    for (int64_t g = 0; g < groups; ++g) {
      for (int64_t in_group = 0; in_group < size; in_group += kLanes) {
        const int64_t i = g * size + in_group;
        codes.write(i, kWhole,
                    from_lanes<Floats>([&](int lane) { return scales.apply(g, values[i + lane]); }));
      }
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
  std::unique_ptr<float[], AlignedDelete> buffer_;
};

}  // namespace

void quantize(const Source& source, const Quantization& job, Runtime& runtime) {
  for (int64_t piece = 0; piece < job.padding.pieces(); ++piece) job.padding.clear(piece);
  const int64_t group_size = group_size_of(source, job);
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
}

}  // namespace quantops::cpu::QUANTOPS_ISA
