// Dequantizes groups that are made of whole vectors, in one pass from codes to stored values.
//
// The bytes are those of the general producer, which still takes a run that has an unusual scale.
#include "cpu/loops/decode.h"

#include "cpu/loops/bfloat16_decoder.h"
#include "cpu/loops/parallel.h"
#include "cpu/loops/producers.h"
#include "cpu/loops/vectors.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

// So many columns have at most a block of scales.
constexpr int64_t kRunWidth = kBlock * kLanes;
// A register of 16-bit values.
constexpr int64_t kStep = 2 * kLanes;

// Stores wait for their cache lines too, and without this they set the pace.
QUANTOPS_INLINE char* fetching_ahead(char* address) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) + 2048));
  return address;
}

// Four-bit codes have as many values as the widest register has lanes.
template <class Element>
QUANTOPS_INLINE Floats load_codes(const char* codes) {
#if defined(__AVX512F__)
  if constexpr (Element::kBits == 4) {
    const Floats table = from_lanes<Floats>([](int lane) { return Element::decode(lane); });
    const Words pairs = Words(_mm512_cvtepu8_epi64(_mm_loadu_si64(codes)));
    return __builtin_shuffle(table, pairs | Words(_mm512_slli_epi64(__m512i(pairs), 28)));
  }
#endif
  return load<Element>(codes, kWhole);
}

// What `count` groups' codes are multiplied by.
void load_scales(const QuantizedRows& stored, int64_t row, int64_t first, int64_t count, float* values) {
  const ScaleView& scales = stored.scales;
  const Tiling& tiling = stored.tiling;
  const int64_t band = tiling.tile_rows == 1 ? row
                                             : row / tiling.batch_rows * tiling.bands_per_batch() +
                                                   row % tiling.batch_rows / tiling.tile_rows;
  const float global = stored.global_scale.at(row);
  if (scales.packing != Packing::kStrided || scales.group_stride != bytes_of(scales.dtype) ||
      !Nvfp4Rule::is_valid(global)) {
    for (int64_t i = 0; i < count; ++i) {
      const char* address = scales.at(band, first + i);
      values[i] = stored.element == DType::kUInt4 ? scales.load_float(address) : scales.load(address, global);
    }
    return;
  }
  select(List<F32, E4M3, E8M0, BF16, F16>{}, scales.dtype, [&]<class Type>(Type) {
    for_each_vector(count, [=, from = Stream<Type>(scales.rows.at(band), first)](int64_t i, auto lanes) {
      const Floats read = from.read(i, lanes);
      save(values + i, kWhole, std::is_same_v<Type, E4M3> ? read / global : read);
    });
  });
}

bool are_at_most(const float* values, int64_t count, float largest) {
  int32_t others = 0;
  for (int64_t i = 0; i < count; ++i) others += !(__builtin_fabsf(values[i]) <= largest);
  return others == 0;
}

// Part of a row, whose groups count from the one that holds its first column.
template <class Element>
struct Groups {
  const QuantizedRows& stored;
  Run run;
  int64_t size, first, count;
  const float* scales;
  char* codes = stored.codes.at(run.row);

  int64_t end_of(int64_t group) const { return at_most((first + group + 1) * size, run.end); }

  float offset_of(int64_t group) const {
    if (Element::kId != DType::kUInt4 || !stored.zero_points.is_present()) return 0;
    return zero_point_offset(*stored.zero_points.strided_at(run.row, first + group));
  }

  const char* codes_at(int64_t col) const {
    return fetching_ahead(codes + static_cast<uint64_t>(col) / (8 / Element::kBits));
  }
};

template <class Type, class Element>
void decode_as_floats(const Groups<Element> groups, char* output) {
  for (int64_t group = 0, col = groups.run.begin; group < groups.count; ++group) {
    const float scale = groups.scales[group], offset = groups.offset_of(group);
    for (const int64_t end = groups.end_of(group); col < end; col += kLanes) {
      Floats values = load_codes<Element>(groups.codes_at(col));
      if constexpr (Element::kId == DType::kUInt4) values -= offset;
      save<Type>(fetching_ahead(output + byte_offset<Type>(col)), kWhole, values * scale);
    }
  }
}

// Returns false if the values have to be written again.
template <class Element>
bool decode_as_bfloat16(const Groups<Element> groups, char* output) {
  Bfloat16Decoder<Element> decoder;
  int64_t col = groups.run.begin;
  const auto set_groups = [&](int64_t first, int64_t second) {
    decoder.set_groups(groups.scales[first], groups.offset_of(first), groups.scales[second],
                       groups.offset_of(second));
  };
  const auto step = [&] {
    const auto values = decoder.decode(groups.codes_at(col));
    std::memcpy(fetching_ahead(output + byte_offset<BF16>(col)), &values, sizeof values);
    col += kStep;
  };
  if (groups.size == kLanes) {
    for (int64_t group = 0; group < groups.count; group += 2) set_groups(group, group + 1), step();
  } else {
    for (int64_t group = 0; group < groups.count; ++group) {
      set_groups(group, group);
      for (const int64_t end = groups.end_of(group); col < end;) step();
    }
  }
  return !decoder.met_nan();
}

// Returns the column from which the run is left to do.
template <class Element, class Type>
[[gnu::flatten]] int64_t decode_vectors(const QuantizedRows& stored, int64_t size, Run run, char* output) {
  run.end = run.end / kStep * kStep;
  if (run.end == run.begin) return run.begin;
  const int64_t first = run.begin / size, count = (run.end - 1) / size + 1 - first;
  alignas(Block) float scales[kBlock + kLanes];
  load_scales(stored, run.row, first, count, scales);
  // Under this limit, no product has to be kept from overflowing, and none but a NaN code's is NaN.
  constexpr float kAboveAnyCode = -2.0f * Element::kLowest;
  if (!are_at_most(scales, count, Type::kLargest / kAboveAnyCode)) return run.begin;

  const Groups<Element> groups = {stored, run, size, first, count, scales};
  if constexpr (kHasBfloat16Decoder<Element, Type>) {
    if ((size == kLanes || size % kStep == 0 || count == 1) && decode_as_bfloat16(groups, output))
      return run.end;
  }
  decode_as_floats<Type>(groups, output);
  return run.end;
}

}  // namespace

bool try_decode(const Job& job, const sinks::Store& sink, Runtime& runtime) {
  const auto* stored = std::get_if<producers::Decode>(&job.producer);
  if (stored == nullptr || job.mask.is_present() || job.hadamard.size != 0) return false;
  const int64_t size = stored->tiling.group_size(job.cols);
  if (size % kLanes != 0 && size != job.cols) return false;

  int64_t (*decode_run)(const QuantizedRows&, int64_t, Run, char*) = nullptr;
  select(FloatTypes{}, job.dtype, [&]<class Type>(Type) {
    select(GroupElements{}, stored->element,
           [&]<class Element>(Element) { decode_run = decode_vectors<Element, Type>; });
  });
  const auto store_run = [&](Run run) {
    char* row = sink.output.at(run.row);
    run.begin = decode_run(*stored, size, run, row);
    for_each_block(run,
                   [&](int64_t col, int64_t count) { RowProducer(job, run.row).store(col, count, row); });
  };
  for_each_run(runtime, job, kRunWidth, [&] { return store_run; });
  return true;
}

}  // namespace quantops::cpu::QUANTOPS_ISA
