// Transforms work on a producer's rounded values, before the sink sees them. The rotary embedding is one.
#pragma once

#include "cuda/primitives/chunk.cuh"
#include "quantops/jobs.h"

namespace quantops::cuda {

// One with operands is made on the host from its job. As a producer does, it first only loads, in `fetch`,
// and then changes a thread's chunks in `apply`.
template <class Transform, class Value>
concept IsTransform = std::constructible_from<Transform, Job> &&
                      requires(const Transform transform, Chunk<Value, 8> (&chunks)[2]) {
                        transform.apply(chunks, transform.fetch(0, 0));
                      };

// For a thread that holds chunk `unit` of each half of the rotated columns, and so both members of eight
// pairs.
template <class Table>
struct Rope {
  static constexpr int N = 8, kRun = N / 2;
  transforms::Rope given;

  explicit Rope(const Job& job) : given(*job.rope) {}

  struct Angles {
    Chunk<Table, kRun> cos[2], sin[2];
  };

  // With a `table_row` of -1, the angles are NaN.
  __device__ __forceinline__ Angles fetch(int64_t table_row, int unit) const {
    const int pairs = static_cast<int>(given.pairs);
    const bool reads = table_row >= 0 && unit * N < pairs;
    const char *cos = given.cos.rows.at(table_row), *sin = given.sin.rows.at(table_row);
    Angles angles;
    unrolled<2>([&](int j) {
      const int first = given.is_interleaved ? j * pairs / 2 + unit * kRun : unit * N + j * kRun;
      if (reads) {
        const Place<true> run = {0, 0, kRun};
        angles.cos[j] = Chunk<Table, kRun>::load(cos + byte_offset<Table>(first), run);
        angles.sin[j] = Chunk<Table, kRun>::load(sin + byte_offset<Table>(first), run);
      } else {
        for (uint32_t& word : angles.cos[j].words.at) word = ~0u;
        angles.sin[j] = angles.cos[j];
      }
    });
    return angles;
  }

  template <class T>
  __device__ __forceinline__ void apply(Chunk<T, N> (&chunks)[2], const Angles& angles) const {
    Floats<N> values[] = {chunks[0].widen(), chunks[1].widen()};
    const auto rotate_each = [&](auto pair_of) {
      unrolled<2>([&](int j) {
        const Floats<kRun> cos = angles.cos[j].widen(), sin = angles.sin[j].widen();
        unrolled<kRun>([&](int i) { pair_of(j, i, cos.at[i], sin.at[i]); });
      });
      unrolled<2>([&](int j) { chunks[j] = Chunk<T, N>::narrow(values[j]); });
    };
    if (given.is_interleaved) {
      rotate_each([&](int j, int i, float cos, float sin) {
        given.rotate(values[j].at[2 * i], values[j].at[2 * i + 1], cos, sin);
      });
    } else {
      rotate_each([&](int j, int i, float cos, float sin) {
        given.rotate(values[0].at[j * kRun + i], values[1].at[j * kRun + i], cos, sin);
      });
    }
  }
};

}  // namespace quantops::cuda
