// Row maps say which memory a row reads and writes, and whether it is skipped.
#pragma once

#include <concepts>

#include "cuda/primitives/chunk.cuh"

namespace quantops::cuda {

// `Rows` is the type in which the other stages hold their operands. With `kIsAligned`, every chunk is
// aligned, and whole or empty. `in_row` gives a stage for a thread that keeps to one row, and reads no
// memory. With `kSkipsRows` the map has a `mask`, which a kernel may read only after it has waited.
template <class Map>
concept IsRowMap = requires {
  typename Map::Rows;
  { Map::kIsAligned } -> std::convertible_to<bool>;
  { Map::kSkipsRows } -> std::convertible_to<bool>;
} && std::constructible_from<Map, RowMask>;

template <Addressing Id>
struct RowMap {
  using Rows = std::conditional_t<needs_one_stride(Id), DenseRows, quantops::Rows>;
  static constexpr Addressing kId = Id;
  static constexpr bool kIsAligned = needs_alignment(Id), kHasOneStride = needs_one_stride(Id),
                        kSkipsRows = false;

  explicit RowMap(const RowMask&) {}

  template <class Stage>
  static __device__ __forceinline__ decltype(auto) in_row(const Stage& stage, auto row) {
    if constexpr (kHasOneStride) {
      return (stage);
    } else {
      Stage pinned = stage;
      pinned.pin(row);
      return pinned;
    }
  }
};

// Types of their own, which profilers show by name.
struct Dense : RowMap<Addressing::kDense> {
  using RowMap::RowMap;
};
struct Strided : RowMap<Addressing::kStrided> {
  using RowMap::RowMap;
};
struct Unaligned : RowMap<Addressing::kUnaligned> {
  using RowMap::RowMap;
};
struct AnyRows : RowMap<Addressing::kAnyRows> {
  using RowMap::RowMap;
};

template <class Map>
struct Masked : Map {
  static constexpr bool kSkipsRows = true;
  RowMask mask;

  explicit Masked(const RowMask& rows_in_use) : Map(rows_in_use), mask(rows_in_use) {}
};

}  // namespace quantops::cuda
