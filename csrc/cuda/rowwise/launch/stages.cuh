// From a kernel's name in the catalog to the types of its stages.
#pragma once

#include "cuda/rowwise/stages/producers/activations.cuh"
#include "cuda/rowwise/stages/producers/decoders.cuh"
#include "cuda/rowwise/stages/producers/gated_rms_norm.cuh"
#include "cuda/rowwise/stages/producers/general_norm.cuh"
#include "cuda/rowwise/stages/producers/modulated_norm.cuh"
#include "cuda/rowwise/stages/producers/residual.cuh"
#include "cuda/rowwise/stages/producers/rms_norm.cuh"
#include "cuda/rowwise/stages/row_maps/row_map.cuh"
#include "cuda/rowwise/stages/sinks/quantize.cuh"
#include "cuda/rowwise/stages/sinks/search.cuh"
#include "cuda/rowwise/stages/sinks/static.cuh"
#include "cuda/rowwise/stages/sinks/store.cuh"
#include "cuda/rowwise/stages/transforms/hadamard.cuh"

namespace quantops::cuda {

template <Kernel K>
using ValueOf = Selected<List<BF16, F16, F32, UInt8>, K.dtype>;

template <Kernel K>
using AddressingOf = Selected<List<Dense, Strided, Unaligned, AnyRows>, K.addressing>;

template <Kernel K>
using RowMapOf = std::conditional_t<K.skips_rows(), Masked<AddressingOf<K>>, AddressingOf<K>>;

template <Kernel K, class All>
auto functions_of() {
  if constexpr (!K.producer.has_option())
    return All{};
  else if constexpr (rounds_activation(K.producer))
    return List<Rounded<Selected<All, activation_of(K.producer)>>>{};
  else
    return List<Selected<All, activation_of(K.producer)>>{};
}

template <Kernel K>
auto producer_of(const Job& job) {
  using enum ProducerKind;
  using T = ValueOf<K>;
  using Rows = typename AddressingOf<K>::Rows;
  constexpr ProducerKind kKind = K.producer.kind;
  [[maybe_unused]] constexpr auto kType = static_cast<DType>(K.producer.option);
  if constexpr (kKind == kLoad)
    return Load<T, Rows>(job);
  else if constexpr (kKind == kGather)
    return Gather<T>(job);
  else if constexpr (kKind == kLoadE4M3)
    return LoadE4M3<Rows>(job);
  else if constexpr (kKind == kActivate)
    return Activate<T, Rows, decltype(functions_of<K, Activations>())>(job);
  else if constexpr (kKind == kGated)
    return Gated<T, Rows, decltype(functions_of<K, AllGatings>())>(job);
  else if constexpr (kKind == kGatedResidual)
    return GatedResidual<T, Rows, Selected<FloatTypes, kType>>(job);
  else if constexpr (K.has_terms(NormTerms::kModulation))
    return ModulatedNorm<T, kKind == kAddNorm>(job);
  else if constexpr (K.has_terms(NormTerms::kOutputGate))
    return GatedRmsNorm<T, Rows>(job);
  else if constexpr (K.traits().has_row_statistics && K.producer.has_option())
    return RmsNorm<T, Rows, kKind == kAddNorm, K.has_terms(NormTerms::kOffsetWeight)>(job);
  else if constexpr (K.traits().has_row_statistics && !needs_one_stride(K.addressing))
    return GeneralNorm<
        T, std::conditional_t<kKind == kNorm, void, std::conditional_t<kKind == kAddNorm, T, F32>>>(job);
  else if constexpr ((kKind == kDecode || kKind == kDecodeRagged) && kType == DType::kUInt4)
    return DecodeInt4<T, Rows, kKind == kDecode ? K.chunk() : 1>(job);
  else if constexpr (kKind == kDecode || kKind == kDecodeRagged)
    return Decode<T, Rows, Selected<Elements, kType>, kKind == kDecode ? K.chunk() : 1>(job);
  else if constexpr (kKind == kDecodeStatic)
    return DecodeStatic<T, Rows, Selected<Elements, kType>>(job);
}

template <Kernel K>
auto transformed_producer_of(const Job& job) {
  if constexpr (K.transform.kind == TransformKind::kHadamard)
    return Rotated<decltype(producer_of<K>(job))>(job);
  else
    return producer_of<K>(job);
}

template <Kernel K>
auto sink_of(const Job& job) {
  using enum SinkKind;
  using Rows = typename AddressingOf<K>::Rows;
  constexpr SinkKind kKind = K.sink.kind;
  if constexpr (kKind == kStore)
    return Store<ValueOf<K>, Rows>(job);
  else if constexpr (K.sink == SinkId(kDefaultGroups, Format::kInt4))
    return DefaultInt4Groups<ValueOf<K>, Rows>(job);
  else if constexpr (kKind == kDefaultGroups)
    return DefaultGroups<Selected<AllFormats, K.format().id>, Rows>(job);
  else if constexpr (kKind == kSearchedGroups)
    return SearchedGroups<Selected<AllFormats, K.format().id>, Rows, EqualWeights>(job);
  else if constexpr (kKind == kWeightedGroups)
    return SearchedGroups<Selected<AllFormats, K.format().id>, Rows, GivenWeights>(job);
  else if constexpr (kKind == kDefaultSegments)
    return DefaultGroups<Selected<AllFormats, K.format().id>, Rows, 0>(job);
  else if constexpr (kKind == kSmallGroups || kKind == kSegments)
    return AnyGroups<Selected<AllFormats, K.format().id>, Rows>(job);
  else if constexpr (kKind == kStatic || kKind == kStaticPerColumn)
    return QuantizeStatic<Selected<Elements, static_cast<DType>(K.sink.option)>, Rows,
                          kKind == kStaticPerColumn>(job);
}

}  // namespace quantops::cuda
