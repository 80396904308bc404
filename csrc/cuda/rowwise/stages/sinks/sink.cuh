// Sinks take a thread's chunk of values and write it out.
#pragma once

#include <concepts>

#include "cuda/primitives/chunk.cuh"
#include "quantops/jobs.h"

namespace quantops::cuda {

// The group that a chunk belongs to, whose `lanes` threads are adjacent in a warp.
struct Group {
  int64_t index;
  int lanes;
  bool is_first_lane;
  bool is_last;
  char* scale = nullptr;  // set by the sink's `locate`
};

// A sink is made on the host from its job, and works in three steps:
//   locate(place, group)                         works out addresses with no read, and returns the chunk's
//   global_scale(row)                            only loads a scale that the whole row shares
//   consume(chunk, place, group, global_scale)   writes; with `kHasGroups`, the whole warp calls it
// `pin(row)` pins its operands to a row. Under a mask, `skip<N>(place, group, mask)` takes the place of the
// last two.
template <class Sink, class Value>
concept IsSink = std::constructible_from<Sink, Job> &&
                 requires(const Sink sink, Chunk<Value, 16> chunk, Place<true> place, Group group) {
                   { sink.locate(place, group) } -> std::same_as<const char*>;
                   sink.consume(chunk, place, group, sink.global_scale(0));
                 };

struct Ungrouped {
  static constexpr bool kHasGroups = false;
  static constexpr int kGroupSize = 0;

  __device__ __forceinline__ float global_scale(int64_t) const { return 1.0f; }
};

}  // namespace quantops::cuda
