// Producers make a thread's chunk of values, in registers and rounded to `Value`.
#pragma once

#include <concepts>

#include "cuda/primitives/chunk.cuh"
#include "quantops/jobs.h"

namespace quantops::cuda {

// A producer is made on the host from its job, and works in three steps:
//   locate(place)            works out addresses without reading memory, and returns `all_of` them
//   fetch<N>(place)          only loads, so that a kernel can have all its loads in flight
//   compute(fetched, place)  gives the chunk, in which values past the place's count are zero
// `pin(row)` pins its operands to a row. What it declares to the planner is in its ProducerTraits.
template <class Producer>
concept IsProducer =
    std::constructible_from<Producer, Job> && requires(const Producer producer, Place<true> place) {
      { producer.locate(place) } -> std::same_as<const char*>;
      producer.compute(producer.template fetch<16>(place), place);
    };

// What its `compute` gives is only held, until `finish(held, chunks, place_of, sum_row)` makes the chunks
// from the thread's whole share of a row. `sum_row(sums, round)` adds a number for each chunk over the row.
template <class Producer>
concept HasRowStatistics = Producer::kHasRowStatistics;

// Its `compute` exchanges values between lanes, so the whole warp calls it.
template <class Producer>
concept UsesWarp = Producer::kUsesWarp;

template <class T, int N>
struct ChunkPair {
  Chunk<T, N> first, second;
};

}  // namespace quantops::cuda
