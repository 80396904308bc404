// Every row-wise kernel that is compiled. The planner takes the most specialised one that fits a job, and a
// fusion with none runs in steps. So a line here changes speed and build time, but no result.
#pragma once

#include <initializer_list>

#include "cuda/rowwise/plan/kernel.h"

namespace quantops::cuda {

// The most kernels for one architecture. A longer list does not compile.
inline constexpr int kKernelBudget = 1000;

template <class Item>
struct Set {
  Item items[24] = {};
  int size = 0;

  constexpr Set(std::initializer_list<Item> given = {}) {
    for (const Item& item : given) add(item);
  }
  constexpr void add(Item item) { items[size++] = item; }
  constexpr const Item* begin() const { return items; }
  constexpr const Item* end() const { return items + size; }

  constexpr Set operator+(const Set& other) const {
    Set both = *this;
    for (const Item& item : other) both.add(item);
    return both;
  }
};

template <class Kind, class Option>
constexpr Set<StageId<Kind>> each(Kind kind, const Set<Option>& options) {
  Set<StageId<Kind>> ids;
  for (const Option option : options) ids.add({kind, option});
  return ids;
}

template <class Kind, class... Types>
constexpr Set<StageId<Kind>> each(Kind kind, List<Types...>) {
  return {StageId<Kind>(kind, Types::kId)...};
}

constexpr Set<Format> formats_where(auto holds, const auto& specs) {
  Set<Format> formats;
  for (const FormatSpec& spec : specs) {
    if (holds(spec)) formats.add(spec.id);
  }
  return formats;
}

// Fusions are opt-in. A format or an activation that is not listed here gets only the few kernels of
// `add_unfused`, and reaches every other stage in two steps.
inline constexpr auto kFusedFormats =
    specs_of(List<Fp8Format, Int8Format, Mxfp8Format, Mxfp4Format, Nvfp4Format>{});
using FusedActivations = List<Silu, Gelu, GeluTanh, Relu2>;
using FusedGatings = List<Silu, Gelu, GeluTanh, SwigluOai>;

class Catalog {
 public:
  constexpr Catalog() {
    add_specialised();
    add_for_experts();
    add_hadamard_and_search();
    add_general();
    add_int4_quantizers();
  }

  constexpr int size() const { return size_; }
  constexpr Kernel operator[](int index) const { return kernels_[index]; }

 private:
  using enum Shape;
  using enum Addressing;
  using enum ProducerKind;
  using enum SinkKind;
  using Spec = const FormatSpec&;

  static constexpr Set<DType> kBF16 = {DType::kBF16}, kF16 = {DType::kF16}, kF32 = {DType::kF32};
  static constexpr Set<DType> kHalves = kBF16 + kF16, kFloats = kHalves + kF32;

  static constexpr Set<Format> kFused = formats_where([](Spec) { return true; }, kFusedFormats);
  static constexpr Set<Format> kByteScaled =
      formats_where([](Spec f) { return f.has_byte_scales(); }, kFusedFormats);
  static constexpr Set<Format> kFusedAnySize =
      formats_where([](Spec f) { return f.has_any_group_size; }, kFusedFormats);
  static constexpr Set<Format> kFp4 =
      formats_where([](Spec f) { return f.element == DType::kE2M1; }, kFusedFormats);
  static constexpr Set<Format> kAnySize =
      formats_where([](Spec f) { return f.has_any_group_size && !f.is_for_weights; }, kFormats);
  static constexpr Set<Format> kAnySizeCodes = formats_where(
      [](Spec f) { return f.has_any_group_size && !f.is_for_weights && f.has_codes; }, kFormats);
  // dynamic_quantize_mxfp4 takes any group size.
  static constexpr Set<Format> kMxfp4 = {Format::kMxfp4};

  static constexpr Set<ProducerId> kActivations = each(kActivate, FusedActivations{});
  static constexpr Set<ProducerId> kGatings = each(kGated, FusedGatings{});
  static constexpr ProducerId kSilu = {kGated, Activation::kSilu};
  static constexpr ProducerId kRoundedSilu = gated_by(Activation::kSilu, true);
  static constexpr ProducerId kGatedNorm = {kNorm, NormTerms::kOutputGate};
  static constexpr Set<ProducerId> kRmsNorms = {{kNorm, NormTerms::kWeight}, {kAddNorm, NormTerms::kWeight}};
  static constexpr Set<ProducerId> kModulatedNorms = {{kNorm, NormTerms::kModulation},
                                                      {kAddNorm, NormTerms::kModulation}};
  static constexpr Set<ProducerId> kAnyNorms = {kNorm, kAddNorm};
  static constexpr Set<SinkId> kStaticScales = {{kStatic, DType::kE4M3}, {kStatic, DType::kInt8}};
  static constexpr Set<SinkId> kRowQuantizers = each(kDefaultGroups, kFused) +
                                                each(kSmallGroups, kFusedAnySize) +
                                                each(kSegments, kFusedAnySize) + kStaticScales;
  static constexpr SinkId kFp8Groups = {kDefaultGroups, Format::kFp8};
  static constexpr SinkId kFp8Rows = {kDefaultSegments, Format::kFp8};
  static constexpr Set<SinkId> kBothRanges = {{kRanges, false}, {kRanges, true}};

  // Aligned kernels, for what models call most.
  constexpr void add_specialised() {
    add_unfused(kDense);
    add({kChunks}, kDense, kBF16, each(kActivate, Activations{}) + each(kGated, GatedActivations{}),
        {kStore});
    add({kChunks}, kDense, kF16 + kF32, kActivations + kGatings, {kStore});
    add({kChunks}, kDense, kFloats, {kLoad}, each(kDefaultGroups, kFused));
    add({kStackedChunks}, kDense, kFloats, {kLoad}, each(kDefaultGroups, kByteScaled));
    add({kSpreadRows}, kDense, kFloats, {kLoad}, each(kSegments, kAnySize + kMxfp4));
    add({kMeasureThinColumns}, kDense, kFloats, {kLoad}, kBothRanges);
    add({kThinColumns}, kDense, kFloats, {kLoad}, each(kSegments, kAnySizeCodes));
    add({kChunks}, kStrided, kBF16, {kLoad}, each(kDefaultGroups, kFused));
    add_gated_residuals(kStrided);

    add({kChunks}, kDense, kBF16, kActivations, each(kDefaultGroups, kFused));
    fuse({kChunks}, kDense, kGatings, each(kDefaultGroups, kFused));
    add({kChunks}, kDense, kBF16, kGatings, each(kSmallGroups, kFusedAnySize) + kStaticScales);
    add({kStackedChunks}, kDense, kBF16, kGatings, each(kDefaultGroups, kByteScaled));
    fuse({kSpreadRows, kFullRows}, kDense, kGatings, each(kSegments, kFusedAnySize));
    fuse({kSpreadRows, kFullRows}, kDense, {kSilu}, {kFp8Rows});
    add({kChunks}, kDense, kF16, {kSilu}, {{kSmallGroups, Format::kFp8}});
    add({kChunks}, kDense, kBF16, {{kGated, Activation::kSigmoid}}, {kFp8Groups});
    add({kChunks}, kDense, kHalves, {kRoundedSilu}, {kStore, kFp8Groups});
    add({kChunks}, kDense, kBF16, {kRoundedSilu}, {{kSmallGroups, Format::kFp8}});
    add({kChunks}, kDense, kBF16, {gated_by(Activation::kGelu, true)}, {kStore});

    add({kNarrowRows, kSpreadRows, kFullRows}, kDense, kFloats, kRmsNorms, {kStore});
    add({kNarrowRows}, kStrided, kHalves, kRmsNorms, {kStore});
    add({kNarrowRows}, kDense, kBF16, {kGatedNorm}, {kStore});
    add({kNarrowRows}, kStrided, kHalves, {kGatedNorm}, {kStore});
    add({kSpreadRows}, kStrided, kBF16, {kGatedNorm}, {kStore, kFp8Groups});
    add({kLongRows, kSquareLongRows}, kDense, kBF16, {{kNorm, NormTerms::kWeight}}, {kStore});
    add({kSpreadRows, kFullRows}, kDense, kBF16, kRmsNorms, kRowQuantizers);
    add({kSpreadRows, kFullRows}, kDense, kF16, kRmsNorms, {kFp8Groups, {kSegments, Format::kFp8}});
    add({kSpreadRows}, kDense, kHalves, kModulatedNorms, {kStore, kFp8Rows});
    add({kFullRows}, kDense, kHalves, {{kNorm, NormTerms::kModulation}}, {kFp8Rows});

    for (const DType dtype : kHalves) {
      for (const DType table : {dtype, DType::kF32})
        add({kHeads}, kStrided, {dtype},
            {kLoad, {kNorm, NormTerms::kWeight}, {kNorm, NormTerms::kOffsetWeight}}, {kStore},
            {TransformKind::kRope, table});
    }
  }

  // Kernels that gather tokens, or follow the counts of an expert buffer.
  constexpr void add_for_experts() {
    const Set<SinkId> in_chunks =
        each(kDefaultGroups, kFused) + each(kSmallGroups, kFusedAnySize) + kStaticScales;
    fuse({kChunks}, kDense, {kGather}, in_chunks);
    fuse({kFullRows}, kDense, {kGather}, each(kSegments, kFusedAnySize));
    add({kChunks}, kAnyRows, kFloats, {kGather}, {kStore});

    fuse({kLiveChunks}, kDense, {kLoad, kGated}, in_chunks);
    fuse({kLiveRows}, kDense, {kLoad, kGated}, each(kSegments, kFusedAnySize));
    add({kLiveChunks}, kDense, kBF16, {kActivate}, in_chunks);
    add({kLiveRows}, kDense, kBF16, {kActivate}, each(kSegments, kFusedAnySize));
    fuse({kLiveChunks}, kDense, {kGated, kSilu}, {kStore});
    fuse({kLiveChunks}, kDense, {kSilu}, each(kDefaultGroups, kFused));
    add({kLiveChunks}, kDense, kBF16, {kRoundedSilu}, {kFp8Groups});
    fuse({kLiveRows}, kDense, {kSilu}, {kFp8Rows});
  }

  constexpr void add_hadamard_and_search() {
    constexpr TransformId kRotated = TransformKind::kHadamard;
    const Set<SinkId> searched = each(kSearchedGroups, kFp4),
                      groups = each(kDefaultGroups, kFused) + searched;
    add({kChunks}, kDense, kHalves, {kLoad}, groups, kRotated);
    add({kChunks}, kDense, kBF16, {kGated}, groups, kRotated);
    add({kSpreadRows}, kStrided, kBF16, kAnyNorms, groups, kRotated);
    add({kFullRows}, kDense, kHalves, {kLoad}, each(kSegments, kFusedAnySize), kRotated);
    add({kChunks}, kDense, kF32, {kLoad}, searched, kRotated);
    add({kChunks}, kDense, kFloats, {kLoad}, {kStore}, kRotated);
    add({kChunks}, kAnyRows, kFloats, {kLoad}, searched + Set<SinkId>{kStore}, kRotated);
    add({kChunks}, kDense, kHalves, {kLoad}, each(kWeightedGroups, kFp4));
    add({kChunks}, kAnyRows, kFloats, {kLoad}, each(kWeightedGroups, kFp4));
  }

  // Kernels that take any address, or read their producer's options at run time.
  constexpr void add_general() {
    add_unfused(kAnyRows);
    add({kChunks}, kAnyRows, kBF16, kActivations + kGatings, {kStore});
    add({kChunks}, kAnyRows, kFloats, {kActivate, kGated}, {kStore});
    add({kChunks}, kAnyRows, kFloats, {kLoad}, each(kDefaultGroups, kByteScaled));
    add({kTinyChunks}, kAnyRows, kFloats, {kLoad}, each(kSmallGroups, kAnySizeCodes));
    add({kChunks}, kAnyRows, kFloats, each(kDecodeRagged, GroupElements{}), {kStore});
    add({kMergeColumns}, kAnyRows, kF32, {kLoad}, {kRanges});
    add({kPairs}, kAnyRows, kFloats, {kLoad}, {kStore}, TransformKind::kRope);

    // Odd widths and offsets are common enough to be spared the code for more strides.
    add({kChunks}, kUnaligned, kBF16, {kLoad},
        each(kDefaultGroups, kByteScaled) + each(kSmallGroups, kFusedAnySize));
    add({kFullRows}, kUnaligned, kBF16, {kLoad}, each(kSegments, kFusedAnySize));
    add({kChunks}, kUnaligned, kHalves, kGatings, {kStore});
    add({kChunks}, kUnaligned, kBF16, {kSilu}, {{kSmallGroups, Format::kFp8}});
    add_gated_residuals(kUnaligned);

    fuse({kChunks}, kDense, {kActivate}, each(kSmallGroups, kFusedAnySize) + kStaticScales);
    fuse({kSpreadRows, kFullRows}, kDense, {kActivate}, each(kSegments, kFusedAnySize));
    fuse({kChunks}, kAnyRows, {kGated}, each(kDefaultGroups, kByteScaled) + kStaticScales);
    add({kChunks}, kAnyRows, kFloats, {kGated}, each(kSmallGroups, kFusedAnySize));
    fuse({kFullRows}, kAnyRows, {kGated}, each(kSegments, kFusedAnySize));

    add({kNarrowRows}, kStrided, kHalves, {kNorm}, {kStore});
    fuse({kSpreadRows, kFullRows}, kStrided, kAnyNorms, kRowQuantizers + Set<SinkId>{kStore});
    fuse({kSpreadRows}, kStrided, {kAddFloat32Norm}, kRowQuantizers + Set<SinkId>{kStore});
    add({kNarrowRows, kFullRows, kLongRows, kSquareLongRows}, kAnyRows, kFloats, kAnyNorms, {kStore});
    add({kFullRows, kLongRows, kSquareLongRows}, kAnyRows, kHalves, {kAddFloat32Norm}, {kStore});
    add({kAddLongRowSquares}, kAnyRows, kF32, {kLoad}, {kStore});
  }

  // Weights are quantized once, so beside the general kernels only the commonest calls have their own.
  constexpr void add_int4_quantizers() {
    add({kChunks}, kDense, kBF16, {kLoad}, {{kDefaultGroups, Format::kInt4}});
    add({kChunks}, kDense, kHalves, {kLoad}, {{kSmallGroups, Format::kInt4}});
    add({kWalks}, kAnyRows, kFloats, {kLoad}, {{kSegments, Format::kInt4}});
  }

  // The decoders and the gated residual stored, and a load into every sink. With the stored activations and
  // norms, those for any rows make two steps always possible.
  constexpr void add_unfused(Addressing addressing) {
    add({kChunks}, addressing, kFloats, each(kDecode, GroupElements{}) + each(kDecodeStatic, ByteElements{}),
        {kStore});
    add({kChunks}, addressing, kFloats, {{kGatedResidual, DType::kF32}}, {kStore});
    add_gated_residuals(addressing);
    add({kTranspose}, addressing, {DType::kUInt8, DType::kBF16, DType::kF32}, {kLoad}, {kStore});

    add({kChunks}, addressing, kFloats, {kLoad},
        each(kSmallGroups, kAnySize + kMxfp4) + each(kStatic, ByteElements{}) +
            each(kStaticPerColumn, ByteElements{}));
    add({kChunks}, addressing, kF32, {kLoadE4M3}, each(kDefaultGroups, kFp4));
    add({kFullRows}, addressing, kFloats, {kLoad}, each(kSegments, kAnySize + kMxfp4));
    add({kTiles}, addressing, kFloats, {kLoad}, {{kSegments, Format::kFp8}});
    add({kMeasureSpans, kMeasureColumns}, addressing, kFloats, {kLoad}, kBothRanges);
    add({kSpans}, addressing, kFloats, {kLoad}, each(kSegments, kAnySize));
    add({kColumns}, addressing, kFloats, {kLoad}, each(kSegments, kAnySizeCodes + kMxfp4));
  }

  // Those whose gate has the values' 16-bit type.
  constexpr void add_gated_residuals(Addressing addressing) {
    for (const DType dtype : kHalves)
      add({kChunks}, addressing, {dtype}, {{kGatedResidual, dtype}}, {kStore});
  }

  // Models seldom run in float16, so it gets only the fusions that they use most: those with FP8, and SiLU's
  // gate.
  static constexpr bool is_fused_in_float16(ProducerId producer, SinkId sink) {
    if (producer.kind == kLoad || producer == kSilu || sink.kind == kStore) return true;
    return sink == (sink.kind == kStatic ? SinkId(kStatic, DType::kE4M3) : SinkId(sink.kind, Format::kFp8));
  }

  // Each combination in bfloat16, and some in float16.
  constexpr void fuse(const Set<Shape>& shapes, Addressing addressing, const Set<ProducerId>& producers,
                      const Set<SinkId>& sinks) {
    for (const ProducerId producer : producers)
      for (const SinkId sink : sinks)
        add(shapes, addressing, is_fused_in_float16(producer, sink) ? kHalves : kBF16, {producer}, {sink});
  }

  // One kernel for each combination.
  constexpr void add(const Set<Shape>& shapes, Addressing addressing, const Set<DType>& dtypes,
                     const Set<ProducerId>& producers, const Set<SinkId>& sinks, TransformId transform = {}) {
    for (const Shape shape : shapes)
      for (const DType dtype : dtypes)
        for (const ProducerId producer : producers)
          for (const SinkId sink : sinks)
            kernels_[size_++] = {shape, addressing, dtype, producer, sink, transform};
  }

  Kernel kernels_[kKernelBudget] = {};
  int size_ = 0;
};

inline constexpr Catalog kCatalog;

}  // namespace quantops::cuda
