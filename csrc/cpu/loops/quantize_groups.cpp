// Quantizes groups that lie within a row, producing each value once.
#include <cstring>
#include <memory>

#include "cpu/loops/convert.h"
#include "cpu/loops/groups.h"
#include "cpu/loops/int4_search.h"
#include "cpu/loops/parallel.h"
#include "cpu/loops/producers.h"
#include "cpu/loops/search.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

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
class RunQuantizer {
 public:
  RunQuantizer(const Job& job, const sinks::Quantize& sink, int64_t group_size, int64_t step)
      : job_(job),
        sink_(sink),
        group_size_(group_size),
        step_(step),
        buffer_(new (std::align_val_t{kCacheLine}) float[step]) {}

  void operator()(Run run) {
    if (job_.mask.skips(run.row)) return skip(run);
    const RowProducer producer(job_, run.row);
    if (job_.cols == 0) return quantize_groups(run.row, 0, 1, int64_t{0}, nullptr, false);
    if constexpr (!Format::kHasCodes) {
      if (group_size_ == job_.cols) return measure_row(run.row);
    }
    for_each_block(run, [&](int64_t col, int64_t count) { quantize(producer, run.row, col, count); }, step_);
  }

 private:
  using Element = typename Format::Element;

  // With no codes to write, values need no buffer. The largest in each lane stands for them.
  void measure_row(int64_t row) const {
    Words largest = {}, unused = {};
    select(FloatTypes{}, job_.dtype, [&]<class Type>(Type) {
      const Stream<Type> x(std::get<producers::Load>(job_.producer).x.at(row), 0);
      for_each_vector(
          job_.cols, [&](int64_t i, auto lanes) { widen_ranges<Format>(largest, unused, x.read(i, lanes)); });
    });
    float values[kLanes];
    std::memcpy(values, &largest, sizeof values);
    quantize_groups(row, 0, 1, int64_t{kLanes}, values, false);
  }

  void quantize(const RowProducer& producer, int64_t row, int64_t first_col, int64_t count) {
    float* values = buffer_.get();
    for_each_block({row, 0, count},
                   [&](int64_t i, int64_t length) { producer.produce(first_col + i, length, values + i); });
    const int64_t first = first_col / group_size_, whole = count / group_size_, rest = count % group_size_;
    // Groups of whole vectors go straight to codes. Others are scaled in the buffer, and then cast.
    const bool is_direct = group_size_ % kLanes == 0 && rest % kLanes == 0 && !sink_.options.clamps;
    const auto run = [&](int64_t skipped, int64_t groups, auto size) {
      quantize_groups(row, first + skipped, groups, size, values + skipped * group_size_, is_direct);
    };
    // The format's default size as a constant, so that short loops unroll.
    if (constexpr int64_t kDefault = Format::kGroupSize; kDefault != 0 && group_size_ == kDefault)
      run(0, whole, std::integral_constant<int64_t, kDefault>{});
    else
      run(0, whole, group_size_);
    if (rest != 0) run(whole, 1, rest);
    if (Format::kHasCodes && !is_direct) {
      apply_clamp(values, count, sink_.options);
      narrow(Element::kId, values, count, sink_.codes.at(row), first_col);
    }
  }

  // Each step is a loop of its own, so that no group waits for another's divisions.
  template <class Size>
  void quantize_groups(int64_t row, int64_t first, int64_t groups, Size size, float* __restrict values,
                       bool is_direct) const {
    const Ranges<Format, kGroupsAtOnce> ranges(values, groups, size);
    ScaleOptions options = sink_.options;
    const float global = sink_.global_scale.at(row);
    Scales<Format, kGroupsAtOnce> scales;
    alignas(kCacheLine) uint32_t stored[kGroupsAtOnce];
    const auto find_scales = [&]() __attribute__((always_inline)) {
      for (int64_t g = 0; g < groups; ++g) {
        Scale scale = Format::scale(ranges[g], options, global);  // g++ would keep a const one in memory
        scales.set(g, scale);
        stored[g] = scale.stored;
      }
    };
    // The default options get a copy of the loop in which they are known, since g++ vectorises no other.
    if (Format::Rule::kHasGlobalScale ? Nvfp4Rule::is_valid(global)
                                      : options.dtype == DType::kF32 && !options.is_power_of_two)
      find_scales();
    else
      find_scales();
    if constexpr (HasCandidates<typename Format::Rule>) {
      if (options.search != Search::kNone) {
        for (int64_t g = 0; g < groups; g += kLanes) {
          const Words amaxes =
              from_lanes<Words>([&](int lane) { return g + lane < groups ? ranges[g + lane].above : 0; });
          const float* weights = importance_of(row, first + g);
          const auto search = weights == nullptr ? search_scales<Format, false> : search_scales<Format, true>;
          search(values + g * size, weights, at_most<int64_t>(groups - g, kLanes), size, amaxes, global,
                 options.search, stored + g);
        }
        for (int64_t g = 0; g < groups; ++g)
          scales.set(g, Candidates<typename Format::Rule>::scale(stored[g], global));
      }
    } else if constexpr (Format::kId == Int4Format::kId) {
      for (int64_t g = 0; options.search != Search::kNone && g < groups; ++g) {
        const Scale scale = search_int4_scale(values + g * size, importance_of(row, first + g), size,
                                              ranges[g], options.dtype);
        scales.set(g, scale);
        stored[g] = scale.stored;
      }
    }

    if (bytes_of(sink_.scales.dtype) == 1) {
      store_bytes(sink_.scales, row, first, groups, stored);
    } else {
      const ScaleWriter<Format> writer(sink_);
      for (int64_t g = 0; g < groups; ++g) writer.write(row, first + g, stored[g], scales.zero_point(g));
    }
    if constexpr (!Format::kHasCodes) return;
    if (!is_direct) {
      for (int64_t g = 0; g < groups; ++g) {
        for (int64_t i = g * size; i < (g + 1) * size; ++i) values[i] = scales.apply(g, values[i]);
      }
      return;
    }
    const Stream<Element> codes(sink_.codes.at(row), first * group_size_);
    for (int64_t g = 0; g < groups; ++g) {
      for (int64_t in_group = 0; in_group < size; in_group += kLanes) {
        const int64_t i = g * size + in_group;
        codes.write(i, kWhole,
                    from_lanes<Floats>([&](int lane) { return scales.apply(g, values[i + lane]); }));
      }
    }
  }

  const float* importance_of(int64_t row, int64_t group) const {
    if (!sink_.importance.is_present()) return nullptr;
    return reinterpret_cast<const float*>(sink_.importance.rows.at(row)) + group * group_size_;
  }

  void skip(Run run) const {
    const int64_t end = run.end == job_.cols ? sink_.scales.groups : run.end / group_size_;
    for (int64_t group = run.begin / group_size_; group < end; ++group) {
      sink_.scales.store_skipped(run.row, group, job_.mask);
    }
    if (Format::kHasCodes && job_.mask.fills && run.end > run.begin) {
      std::memset(sink_.codes.at<Element>(run.row, run.begin), 0, byte_offset<Element>(run.end - run.begin));
    }
  }

  const Job& job_;
  const sinks::Quantize& sink_;
  int64_t group_size_;
  int64_t step_;
  std::unique_ptr<float[], AlignedDelete> buffer_;
};

}  // namespace

void quantize_groups(const Job& job, const sinks::Quantize& sink, Runtime& runtime) {
  const int64_t group_size = sink.tiling.group_size(job.cols);
  select(AllFormats{}, sink.format, [&]<class Format>(Format) {
    // Four-bit codes of odd groups share bytes, so groups are taken in pairs.
    const int64_t together = Format::Element::kBits == 4 && group_size % 2 != 0 ? 2 : 1;
    const int64_t step =
        group_size * round_up(clamp<int64_t>(kBlock / group_size, 1, kGroupsAtOnce), together);
    const int64_t width = run_width(job, round_up(8 * kBlock, step));
    for_each_run(runtime, job, width, [&] { return RunQuantizer<Format>(job, sink, group_size, step); });
  });
}

}  // namespace quantops::cpu::QUANTOPS_ISA
