// Every kernel that is compiled. The planner takes the most specialised one that fits a job, and a fusion
// with none runs in steps. So a line here changes speed and build time, but no result.
#pragma once

#include <initializer_list>

#include "cuda/plan/kernel.h"

namespace quantops::cuda {

// The most kernels for one architecture. A longer list does not compile.
inline constexpr int kKernelBudget = 1300;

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

constexpr Set<Format> formats_where(auto holds) {
  Set<Format> formats;
  for (const FormatSpec& spec : kFormats) {
    if (holds(spec)) formats.add(spec.id);
  }
  return formats;
}

class Catalog {
 public:
  constexpr Catalog() {
    add_specialised();
    add_for_experts();
    add_hadamard_and_search();
    add_general();
    add_products();
  }

  constexpr int size() const { return size_; }
  constexpr Kernel operator[](int index) const { return kernels_[index]; }

 private:
  using enum Shape;
  using enum Addressing;
  using enum ProducerKind;
  using enum SinkKind;
  using Spec = const FormatSpec&;

  static constexpr Set<DType> kHalves = {DType::kBF16, DType::kF16},
                              kFloats = kHalves + Set<DType>{DType::kF32};

  static constexpr Set<Format> kNamed = formats_where([](Spec f) { return f.is_named(); });
  static constexpr Set<Format> kByteScaled = formats_where([](Spec f) { return f.has_byte_scales(); });
  static constexpr Set<Format> kNamedAnySize =
      formats_where([](Spec f) { return f.is_named() && f.has_any_group_size; });
  static constexpr Set<Format> kAnySize = formats_where([](Spec f) { return f.has_any_group_size; });
  static constexpr Set<Format> kAnySizeCodes =
      formats_where([](Spec f) { return f.has_any_group_size && f.has_codes; });
  // dynamic_quantize_mxfp4 takes any group size.
  static constexpr Set<Format> kMxfp4 = {Format::kMxfp4};
  static constexpr Set<Format> kFp4 = formats_where([](Spec f) { return f.is_fp4() && f.is_named(); });

  static constexpr Set<ProducerId> kActivations = each(kActivate, Activations{});
  static constexpr Set<ProducerId> kGatings = each(kGated, GatedActivations{});
  static constexpr Set<ProducerId> kRmsNorms = {{kNorm, NormTerms::kWeight}, {kAddNorm, NormTerms::kWeight}};
  static constexpr Set<ProducerId> kModulatedNorms = {{kNorm, NormTerms::kModulation},
                                                      {kAddNorm, NormTerms::kModulation}};
  static constexpr Set<ProducerId> kAnyNorms = {kNorm, kAddNorm};
  static constexpr Set<SinkId> kStaticScales = {{kStatic, DType::kE4M3}, {kStatic, DType::kInt8}};
  static constexpr Set<SinkId> kRowQuantizers = each(kDefaultGroups, kNamed) +
                                                each(kSmallGroups, kNamedAnySize) +
                                                each(kSegments, kNamedAnySize) + kStaticScales;
  static constexpr SinkId kFp8Rows = {kDefaultSegments, Format::kFp8};
  static constexpr Set<SinkId> kBothRanges = {{kRanges, false}, {kRanges, true}};

  // Aligned kernels, for what models call most.
  constexpr void add_specialised() {
    add_unfused(kDense);
    add({kChunks}, kDense, kFloats, {kLoad}, each(kDefaultGroups, kNamed));
    add({kStackedChunks}, kDense, kFloats, {kLoad}, each(kDefaultGroups, kByteScaled));
    add({kSpreadRows}, kDense, kFloats, {kLoad}, each(kSegments, kAnySize + kMxfp4));
    add({kMeasureThinColumns}, kDense, kFloats, {kLoad}, kBothRanges);
    add({kThinColumns}, kDense, kFloats, {kLoad}, each(kSegments, kAnySizeCodes));
    add({kChunks}, kStrided, kHalves, {kLoad}, each(kDefaultGroups, kNamed));
    add_gated_residuals(kStrided);

    add({kChunks}, kDense, kHalves, kActivations + kGatings, each(kDefaultGroups, kNamed));
    add({kChunks}, kDense, kHalves, kGatings, each(kSmallGroups, kNamedAnySize) + kStaticScales);
    add({kStackedChunks}, kDense, kHalves, kGatings, each(kDefaultGroups, kByteScaled));
    add({kSpreadRows, kFullRows}, kDense, kHalves, kGatings, each(kSegments, kNamedAnySize));
    add({kSpreadRows, kFullRows}, kDense, kHalves, {{kGated, Activation::kSilu}}, {kFp8Rows});

    add({kNarrowRows, kSpreadRows, kFullRows}, kDense, kFloats, kRmsNorms, {kStore});
    add({kNarrowRows}, kStrided, kHalves, kRmsNorms, {kStore});
    add({kLongRows, kSquareLongRows}, kDense, kHalves, {{kNorm, NormTerms::kWeight}}, {kStore});
    add({kSpreadRows, kFullRows}, kDense, kHalves, kRmsNorms, kRowQuantizers);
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
        each(kDefaultGroups, kNamed) + each(kSmallGroups, kNamedAnySize) + kStaticScales;
    add({kChunks}, kDense, kHalves, {kGather}, in_chunks);
    add({kFullRows}, kDense, kHalves, {kGather}, each(kSegments, kNamedAnySize));
    add({kChunks}, kAnyRows, kFloats, {kGather}, {kStore});

    constexpr ProducerId kSilu = {kGated, Activation::kSilu};
    add({kLiveChunks}, kDense, kHalves, {kLoad, kActivate, kGated}, in_chunks);
    add({kLiveRows}, kDense, kHalves, {kLoad, kActivate, kGated}, each(kSegments, kNamedAnySize));
    add({kLiveChunks}, kDense, kHalves, {kGated, kSilu}, {kStore});
    add({kLiveChunks}, kDense, kHalves, {kSilu}, each(kDefaultGroups, kNamed));
    add({kLiveRows}, kDense, kHalves, {kSilu}, {kFp8Rows});
  }

  constexpr void add_hadamard_and_search() {
    constexpr TransformId kRotated = TransformKind::kHadamard;
    const Set<SinkId> searched = each(kSearchedGroups, kFp4),
                      groups = each(kDefaultGroups, kNamed) + searched;
    add({kChunks}, kDense, kHalves, {kLoad, kGather, kActivate, kGated}, groups, kRotated);
    add({kSpreadRows}, kStrided, kHalves, kAnyNorms, groups, kRotated);
    add({kFullRows}, kDense, kHalves, {kLoad}, each(kSegments, kNamedAnySize), kRotated);
    add({kChunks}, kDense, {DType::kF32}, {kLoad}, searched, kRotated);
    add({kChunks}, kDense, kFloats, {kLoad}, {kStore}, kRotated);
    add({kChunks}, kAnyRows, kFloats, {kLoad}, searched + Set<SinkId>{kStore}, kRotated);
  }

  // Kernels that take any address, or read their producer's options at run time.
  constexpr void add_general() {
    add_unfused(kAnyRows);
    add({kChunks}, kAnyRows, kFloats, {kLoad, kGated}, each(kDefaultGroups, kByteScaled));
    add({kTinyChunks}, kAnyRows, kFloats, {kLoad}, each(kSmallGroups, kAnySizeCodes));
    add({kChunks}, kAnyRows, kFloats, each(kDecodeRagged, GroupElements{}), {kStore});
    add({kMergeColumns}, kAnyRows, {DType::kF32}, {kLoad}, {kRanges});
    add({kPairs}, kAnyRows, kFloats, {kLoad}, {kStore}, TransformKind::kRope);

    // Odd widths and offsets are common enough to be spared the code for more strides.
    add({kChunks}, kUnaligned, kHalves, {kLoad},
        each(kDefaultGroups, kByteScaled) + each(kSmallGroups, kNamedAnySize));
    add({kFullRows}, kUnaligned, kHalves, {kLoad}, each(kSegments, kNamedAnySize));
    add({kChunks}, kUnaligned, kHalves, kGatings, {kStore});
    add({kChunks}, kUnaligned, kHalves, {{kGated, Activation::kSilu}}, {{kSmallGroups, Format::kFp8}});
    add_gated_residuals(kUnaligned);

    add({kChunks}, kDense, kHalves, {kActivate}, each(kSmallGroups, kNamedAnySize) + kStaticScales);
    add({kSpreadRows, kFullRows}, kDense, kHalves, {kActivate}, each(kSegments, kNamedAnySize));
    add({kChunks}, kAnyRows, kFloats, {kGated},
        each(kSmallGroups, kNamedAnySize) + kStaticScales + Set<SinkId>{kStore});
    add({kFullRows}, kAnyRows, kFloats, {kGated}, each(kSegments, kNamedAnySize));

    add({kNarrowRows}, kStrided, kHalves, {kNorm}, {kStore});
    add({kSpreadRows, kFullRows}, kStrided, kHalves, kAnyNorms, kRowQuantizers + Set<SinkId>{kStore});
    add({kSpreadRows}, kStrided, kHalves, {kAddFloat32Norm}, kRowQuantizers + Set<SinkId>{kStore});
    add({kNarrowRows, kFullRows, kLongRows, kSquareLongRows}, kAnyRows, kFloats, kAnyNorms, {kStore});
    add({kFullRows, kLongRows, kSquareLongRows}, kAnyRows, kHalves, {kAddFloat32Norm}, {kStore});
    add({kAddLongRowSquares}, kAnyRows, {DType::kF32}, {kLoad}, {kStore});
  }

  constexpr void add_products() {
    using enum Product;
    for (const Product product : {kEightTokens, kThirtyTwoTokens, kSixtyFourTokens})
      add({kProduct}, kDense, kHalves, each(kWeights, kFp4 + kNamedAnySize), {{kMultiply, product}});
    add({kProduct}, kDense, kHalves, {{kWeights, Format::kNvfp4}}, {{kMultiply, kSixteenOfNvfp4}});
    add({kProduct}, kDense, kHalves, each(kWeights, kNamedAnySize + Set<Format>{Format::kMxfp4}),
        {{kMultiply, kSixteenTokens}});
  }

  // Every elementwise producer stored, and a load into every sink. For any rows, these make two steps always
  // possible.
  constexpr void add_unfused(Addressing addressing) {
    add({kChunks}, addressing, kFloats,
        kActivations + kGatings + each(kDecode, GroupElements{}) + each(kDecodeStatic, ByteElements{}),
        {kStore});
    add({kChunks}, addressing, kFloats, {{kGatedResidual, DType::kF32}}, {kStore});
    add_gated_residuals(addressing);
    add({kTranspose}, addressing, {DType::kUInt8, DType::kBF16, DType::kF32}, {kLoad}, {kStore});

    add({kChunks}, addressing, kFloats, {kLoad},
        each(kSmallGroups, kAnySize + kMxfp4) + each(kStatic, ByteElements{}) +
            each(kStaticPerColumn, ByteElements{}));
    add({kChunks}, addressing, {DType::kF32}, {kLoadE4M3}, each(kDefaultGroups, kFp4));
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
