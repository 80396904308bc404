// Codes with scales that are measured from the values: a scale choice, an encoder and a scale writer.
#pragma once

#include "cuda/primitives/ranges.cuh"
#include "cuda/rowwise/stages/sinks/encoder.cuh"
#include "cuda/rowwise/stages/sinks/scale_choice.cuh"
#include "cuda/rowwise/stages/sinks/scale_writer.cuh"

namespace quantops::cuda {

// `GroupSize` is 0 unless it is known when compiling.
template <class FormatType, class Rows, class Choice, class Writer, int GroupSize>
struct Quantize {
  using Format = FormatType;
  using Element = typename Format::Element;
  static constexpr bool kHasGroups = true;
  static constexpr bool kHasZeroPoint = Format::Rule::kHasZeroPoint;
  static constexpr int kGroupSize = GroupSize;

  Rows codes;
  GlobalScale global;
  Choice choice;
  Writer writer;

  explicit Quantize(const Job& job) : Quantize(std::get<sinks::Quantize>(job.sink)) {}
  explicit Quantize(const sinks::Quantize& given)
      : codes(given.codes), global(given.global_scale), choice(given.options), writer(given) {}

  __device__ __forceinline__ void pin(int64_t row) { codes.pin(row); }

  __device__ __forceinline__ const char* locate(auto place, Group& group) const {
    group.scale = writer.locate(place.row, group.index);
    const char* output = codes.template at<Element>(place.row, place.col);
    return Format::Rule::kHasGlobalScale ? all_of(output, global.rows.data) : output;
  }

  __device__ __forceinline__ float global_scale(int64_t row) const {
    return Format::Rule::kHasGlobalScale ? global.at(row) : 1.0f;
  }

  template <class T, int N>
  __device__ __forceinline__ void consume(const Chunk<T, N>& chunk, auto place, Group group,
                                          float global_scale) const {
    const Range range = merge_lanes<kHasZeroPoint>(range_of<kHasZeroPoint>(chunk), group.lanes);
    const Chunk<T, N> chunks[] = {chunk};
    consume_measured(chunks, [&](int) { return place; }, group, range, global_scale);
  }

  // A thread's chunks of one group, whose range is known.
  template <class T, int N, int Chunks>
  __device__ __forceinline__ void consume_measured(const Chunk<T, N> (&chunks)[Chunks], auto place_of,
                                                   Group group, Range range, float global_scale) const {
    const int64_t row = place_of(0).row;
    if constexpr (Choice::kHasFastPath) {
      // Each side goes to the end, so that no register has to outlive a call.
      if (__builtin_expect(choice.takes_fast_path(range, global_scale), 1)) {
        const Scale scale = choice.choose_fast(range, global_scale);
        unrolled<Chunks>([&](int j) {
          Encoder<Format>::by_reciprocal(chunks[j], scale.value, 0)
              .zero_unless(scale.is_usable)
              .store(codes, place_of(j));
        });
        return write_scale(row, group, scale);
      }
      const Scale scale = scale_of(range, global_scale);
      write_scale(row, group, scale);
      unrolled<Chunks>([&](int j) {
        Encoder<Format>::by_true_division(chunks[j], scale, choice.options).store(codes, place_of(j));
      });
    } else {
      const Scale scale = scale_of(range, global_scale);
      unrolled<Chunks>([&](int j) { write_codes(chunks[j], place_of(j), scale, range); });
      write_scale(row, group, scale);
    }
  }

  template <int N>
  __device__ __forceinline__ void skip(auto place, Group group, const RowMask& mask) const {
    if (Format::kHasCodes && mask.fills) Chunk<Element, N>{}.store(codes, place);
    if (group.is_first_lane) writer.scales.store_skipped(place.row, group.index, mask);
  }

  // The parts one by one, for shapes that find a group's range themselves.

  __device__ __forceinline__ Scale scale_of(Range range, float global_scale = 1.0f) const {
    return choice.choose(range, global_scale);
  }

  template <class T, int N>
  __device__ __forceinline__ void write_codes(const Chunk<T, N>& chunk, auto place, const Scale& scale,
                                              Range range) const {
    if constexpr (Format::kHasCodes)
      Encoder<Format>::encode(chunk, scale, range, choice.options).store(codes, place);
  }

  __device__ __forceinline__ void write_scale(int64_t band, Group group, const Scale& scale) const {
    if (group.is_first_lane) writer.write(band, group, scale);
  }
};

template <class Format, class ForFloats>
using WriterFor =
    std::conditional_t<bytes_of(Format::Rule::kScaleType) == 1, ByteScales,
                       std::conditional_t<Format::Rule::kHasZeroPoint, ScalesAndZeroPoints, ForFloats>>;

template <class Format, class Rows>
using AnyGroups = Quantize<Format, Rows, MeasuredScale<Format>, WriterFor<Format, AnyScales>, 0>;

// Powers of two need no division, so the MX formats' rules can stay a run-time option.
template <class Format, class Rows, int GroupSize = Format::kGroupSize>
using DefaultGroups = Quantize<
    Format, Rows,
    std::conditional_t<Format::Rule::kIsAlwaysPowerOfTwo, MeasuredScale<Format>, DefaultScale<Format>>,
    WriterFor<Format, Float32Scales>, GroupSize>;

template <class Half, class Rows>
  requires(Half::kBits == 16)
using DefaultInt4Groups = Quantize<Int4Format, Rows, Int4Scale<Half>, HalfScales, Int4Format::kGroupSize>;

}  // namespace quantops::cuda
