// Joins each kernel's shape to its stages. The build instantiates `add_launchers` in a file for each part.
#pragma once

#include <utility>

#include "cuda/rowwise/kernels/chunks.cuh"
#include "cuda/rowwise/kernels/columns.cuh"
#include "cuda/rowwise/kernels/heads.cuh"
#include "cuda/rowwise/kernels/live_rows.cuh"
#include "cuda/rowwise/kernels/long_rows.cuh"
#include "cuda/rowwise/kernels/rows.cuh"
#include "cuda/rowwise/kernels/spans.cuh"
#include "cuda/rowwise/kernels/thin_columns.cuh"
#include "cuda/rowwise/kernels/tiles.cuh"
#include "cuda/rowwise/kernels/transpose.cuh"
#include "cuda/rowwise/kernels/walks.cuh"
#include "cuda/rowwise/launch/launch.h"
#include "cuda/rowwise/launch/stages.cuh"
#include "cuda/rowwise/plan/catalog.h"

namespace quantops::cuda {

template <class Grid, class... Parameters>
void start(const Launch& launch, void (*kernel)(NextKernel, Grid, Parameters...),
           const std::type_identity_t<Parameters>&... arguments) {
  launch.stream.launch(launch.step.shape, kernel, std::get<Grid>(launch.step.grid), arguments...);
}

// The shapes that take any producer.
template <Kernel K>
void launch_pipeline(const Launch& launch) {
  using enum Shape;
  using Map = RowMapOf<K>;
  const auto producer = transformed_producer_of<K>(launch.job);
  const auto sink = sink_of<K>(launch.job);
  using Producer = std::remove_const_t<decltype(producer)>;
  using Sink = std::remove_const_t<decltype(sink)>;
  static_assert(IsRowMap<Map> && IsProducer<Producer> && IsSink<Sink, typename Producer::Value>);
  static_assert(HasRowStatistics<Producer> == K.traits().has_row_statistics);
  constexpr int N = K.chunk();
  if constexpr (K.transform.kind == TransformKind::kRope) {
    const Job& twin = launch.job.twin != nullptr ? *launch.job.twin : launch.job;
    const HeadStages<Producer, Sink> stages = {{{producer, sink}, {Producer(twin), Sink(twin)}}};
    if constexpr (K.shape == kPairs) {
      return start(launch, pair_kernel<Producer, Sink>, *launch.job.rope, stages);
    } else {
      using Transform = Rope<Selected<FloatTypes, static_cast<DType>(K.transform.option)>>;
      static_assert(IsTransform<Transform, typename Producer::Value>);
      return start(launch, head_kernel<Map, Producer, Transform, Sink>, Transform(launch.job), stages);
    }
  } else if constexpr (K.shape == kLiveChunks) {
    return start(launch, live_chunk_kernel<N, K.live_registers(), Map, Producer, Sink>, producer, sink,
                 Map(launch.job.mask));
  } else if constexpr (K.shape == kLiveRows) {
    return start(launch, live_row_kernel<N, K.live_registers(), Map, Producer, Sink>, producer, sink,
                 Map(launch.job.mask));
  } else if constexpr (K.shape == kSquareLongRows) {
    return start(launch, square_long_rows_kernel<N, Map, Producer>, producer, launch.scratch);
  } else if constexpr (K.shape == kLongRows) {
    return start(launch, long_row_kernel<N, Map, Producer, Sink>, producer, sink, launch.scratch);
  } else if constexpr (K.shape == kNarrowRows || K.shape == kSpreadRows || K.shape == kFullRows) {
    return start(
        launch,
        row_kernel<N, K.chunks_per_thread(), K.shape == kNarrowRows, K.has_segments(), Map, Producer, Sink>,
        producer, sink, Map(launch.job.mask));
  } else {
    static_assert(!HasRowStatistics<Producer>);
    return start(
        launch,
        chunk_kernel<N, K.shape == kStackedChunks, K.has_steps(), K.chunk_registers(), Map, Producer, Sink>,
        producer, sink, Map(launch.job.mask));
  }
}

// The shapes that read their input twice or in tiles, and so take only a load.
template <Kernel K>
void launch_load(const Launch& launch) {
  using enum Shape;
  using T = ValueOf<K>;
  using Map = RowMapOf<K>;
  static_assert(K.producer.kind == ProducerKind::kLoad);
  constexpr int N = K.chunk();
  const typename Map::Rows x = producer_of<K>(launch.job).x;
  if constexpr (K.sink.kind == SinkKind::kRanges) {
    constexpr bool kHasZeroPoint = K.sink.option;
    if constexpr (K.shape == kMeasureSpans)
      return start(launch, measure_spans_kernel<N, Map, T, kHasZeroPoint>, x, Map(launch.job.mask),
                   launch.scratch);
    else if constexpr (K.shape == kMeasureColumns)
      return start(launch, measure_columns_kernel<N, Map, T, kHasZeroPoint>, x, launch.scratch);
    else
      return start(launch, measure_thin_columns_kernel<T, kHasZeroPoint>, x, launch.scratch);
  } else {
    const auto sink = sink_of<K>(launch.job);
    using Sink = std::remove_const_t<decltype(sink)>;
    if constexpr (K.shape == kTiles)
      return start(launch, tile_kernel<N, K.chunks_per_thread(), Map, T, Sink>, x, sink);
    else if constexpr (K.shape == kSpans)
      return start(launch, span_kernel<N, Map, T, Sink>, x, sink, Map(launch.job.mask), launch.scratch);
    else if constexpr (K.shape == kWalks)
      return start(launch, walk_kernel<N, Map, T, Sink>, x, sink, Map(launch.job.mask));
    else if constexpr (K.shape == kColumns)
      return start(launch, column_kernel<N, Map, T, Sink>, x, sink, launch.scratch);
    else
      return start(launch, thin_column_kernel<T, Sink>, x, sink, launch.scratch);
  }
}

template <Kernel K>
void launch_kernel(const Launch& launch) {
  using enum Shape;
  if constexpr (K.shape == kAddLongRowSquares) {
    return start(launch, add_long_row_squares_kernel<64>, launch.scratch);
  } else if constexpr (K.shape == kMergeColumns) {
    return start(launch, merge_columns_kernel<8>, launch.scratch);
  } else if constexpr (K.shape == kTranspose) {
    using Rows = typename RowMapOf<K>::Rows;
    return start(launch, transpose_kernel<K.chunk(), RowMapOf<K>, ValueOf<K>>,
                 Rows(std::get<producers::Transpose>(launch.job.producer).columns),
                 sink_of<K>(launch.job).output);
  } else if constexpr (K.shape < kTiles) {
    return launch_pipeline<K>(launch);
  } else {
    return launch_load<K>(launch);
  }
}

template <int First, int... Offsets>
void fill(Launcher* table, std::integer_sequence<int, Offsets...>) {
  ((table[First + Offsets] = launch_kernel<kCatalog[First + Offsets]>), ...);
}

template <int Index>
void add_launchers(Launcher* table) {
  constexpr int kFirst = kCatalog.size() * Index / kCatalogParts;
  constexpr int kEnd = kCatalog.size() * (Index + 1) / kCatalogParts;
  fill<kFirst>(table, std::make_integer_sequence<int, kEnd - kFirst>{});
}

}  // namespace quantops::cuda
