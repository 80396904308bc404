// The producers that decode codes.
#include "cuda/kernels.h"
#include "cuda/producers.cuh"
#include "cuda/shapes/chunks.cuh"

namespace quantops::cuda {
namespace {

template <class T, class Element>
struct DequantizeStatic : ProducerOf<T> {
  static constexpr bool kLocatesFactor = true;
  Rows codes;
  Broadcast scale, offset;

  explicit DequantizeStatic(const Source& source)
      : codes(source.x), scale(source.factor), offset(source.offset) {}

  __device__ __forceinline__ void locate(auto& place) const { place.factor = scale.rows.at(place.row); }

  __device__ __forceinline__ const char* first_address(auto place) const {
    return codes.at<Element>(place.row, place.col);
  }

  template <int N>
  __device__ __forceinline__ Chunk<Element, N> fetch(auto place) const {
    return Chunk<Element, N>::load(codes, place);
  }

  template <int N>
  __device__ __forceinline__ Chunk<T, N> compute(const Chunk<Element, N>& fetched, auto place) const {
    const Floats<N> scales = load_broadcast<ScaleTypes, N>(scale, place.factor, place);
    Floats<N> values;
    if (kIsInteger<Element> && offset.is_present()) {
      const Floats<N> offsets = load_broadcast<OffsetTypes, N>(offset, offset.rows.at(place.row), place);
      values = fetched.widen();
      for (int i = 0; i < N; ++i) values.at[i] -= offsets.at[i];
    } else {
      values = fetched.widen();
    }
    for (int i = 0; i < N; ++i) values.at[i] *= scales.at[i];
    return Chunk<T, N>::narrow(values);
  }
};

// With `IsRagged`, a chunk can lie in several groups.
template <class T, class Element, bool IsRagged>
struct Dequantize : ProducerOf<T> {
  static constexpr int kStoredChunk = Element::kBits == 8 ? ProducerOf<T>::kStoredChunk : kPerWord<Element>;
  static constexpr bool kLocatesFactor = !IsRagged;
  Rows codes;
  GlobalScale global_scale;
  Divider32 by_group_chunks;
  Divider64 by_group_size;
  ScaleView scales;
  Bands bands;

  explicit Dequantize(const Source& source)
      : codes(source.x),
        global_scale(source.global_scale),
        by_group_chunks(
            static_cast<uint32_t>(ceil_div(at_most(source.tiling.tile_cols, source.cols), kStoredChunk))),
        by_group_size(IsRagged ? source.tiling.tile_cols : 1),
        scales(source.scales),
        bands(source.tiling) {}

  __device__ __forceinline__ void locate(auto& place) const {
    const auto chunk = static_cast<uint32_t>(static_cast<uint64_t>(place.col) / kStoredChunk);
    if constexpr (kLocatesFactor)
      place.factor = scales.at(bands.of_row(place.row), by_group_chunks.divide(chunk));
  }

  __device__ __forceinline__ const char* first_address(auto place) const {
    return codes.at<Element>(place.row, place.col);
  }

  template <int N>
  __device__ __forceinline__ Chunk<Element, N> fetch(auto place) const {
    return Chunk<Element, N>::load(codes, place);
  }

  template <int N>
  __device__ __forceinline__ Chunk<T, N> compute(const Chunk<Element, N>& fetched, auto place) const {
    const float global = Element::kBits == 4 ? global_scale.at(place.row) : 1.0f;
    Floats<N> values;
    if constexpr (IsRagged) {
      values = fetched.widen();
      const int64_t band = bands.of_row(place.row);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        // The spare nibble of an odd FP4 row can lie past the last group.
        const int64_t group = at_most<int64_t>(by_group_size.divide(place.col + i), scales.groups - 1);
        values.at[i] *= scales.load(scales.at(band, group), global);
      }
    } else {
      __builtin_assume(__isGlobal(place.factor));
      const float scale = scales.load(place.factor, global);
      // Only now, or the scale's load would wait for the codes'.
      values = fetched.widen();
      for (float& value : values.at) value *= scale;
    }
    return Chunk<T, N>::narrow(values);
  }
};

}  // namespace

void store_dequantized(const Source& source, Rows output, Runtime& runtime) {
  select(FloatTypes{}, source.dtype, [&]<class T>(T) {
    if (source.producer == Producer::kDequantizeStatic) {
      return select(ByteElements{}, source.element, [&]<class Element>(Element) {
        store_chunks<DequantizeStatic<T, Element>>(source, output, runtime);
      });
    }
    select(List<E4M3, E5M2, Int8, E2M1>{}, source.element, [&]<class Element>(Element) {
      using Whole = Dequantize<T, Element, false>;
      const int64_t group_size = source.tiling.tile_cols;
      if (group_size % Whole::kStoredChunk == 0 || group_size >= source.cols)
        store_chunks<Whole>(source, output, runtime);
      else
        store_chunks<Dequantize<T, Element, true>>(source, output, runtime);
    });
  });
}

}  // namespace quantops::cuda
