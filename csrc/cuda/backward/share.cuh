// A thread's share of a norm's row, and sums over the row. A row's threads lie along x.
#pragma once

#include "cuda/backward/kernels.h"
#include "cuda/primitives/chunk.cuh"

namespace quantops::cuda::backward {

using Values = Floats<kShare>;

// The columns of a share: chunks of N, which lie a row's threads apart. Values outside the row read as zero.
template <int N, bool IsAligned>
class Share {
 public:
  // The row's threads cover the columns from `start` on.
  __device__ __forceinline__ Share(int64_t start, int64_t cols)
      : first_(start + threadIdx.x * N), remaining_(count_before<kShare * kMostNormThreads>(cols, first_)) {}

  __device__ __forceinline__ bool holds(int i) const {
    return offset(i / N) + (IsAligned ? 0 : i % N) < remaining_;
  }

  template <class Type>
  __device__ __forceinline__ Chunk<Type, kShare> load(const char* row, bool is_wanted) const {
    using Part = Chunk<Type, N>;
    Chunk<Type, kShare> share;
    unrolled<kShare / N>([&](int j) {
      const Words<Part::kWords> words = load_words<IsAligned, Part::kWords>(
          row + byte_offset<Type>(first_) + offset(j) * (Type::kBits / 8), Part::bytes(count(j, is_wanted)));
      for (int i = 0; i < Part::kWords; ++i) share.words.at[j * Part::kWords + i] = words.at[i];
    });
    return share;
  }

  template <class Type>
  __device__ __forceinline__ Chunk<Type, kShare> load(const Rows& rows, int64_t row, bool is_wanted) const {
    return load<Type>(rows.at(row), is_wanted && rows.data != nullptr);
  }

  template <class Type>
  __device__ __forceinline__ void store(char* row, bool is_wanted, const Values& values) const {
    using Part = Chunk<Type, N>;
    unrolled<kShare / N>([&](int j) {
      Floats<N> part;
      for (int i = 0; i < N; ++i) part.at[i] = values.at[j * N + i];
      store_words<IsAligned>(row + byte_offset<Type>(first_) + offset(j) * (Type::kBits / 8),
                             Part::bytes(count(j, is_wanted)), Part::narrow(part).words);
    });
  }

 private:
  static __device__ __forceinline__ int offset(int chunk) { return chunk * N * blockDim.x; }

  __device__ __forceinline__ int count(int chunk, bool is_wanted) const {
    return is_wanted ? count_within<N, IsAligned>(remaining_ - offset(chunk)) : 0;
  }

  int64_t first_;
  int remaining_;
};

// Adds term(i) over a share, in chains that overlap.
template <class Term>
__device__ __forceinline__ float sum_of_share(Term term) {
  float sums[4] = {};
  unrolled<kShare>([&](int i) { sums[i % 4] = i < 4 ? term(i) : sums[i % 4] + term(i); });
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

template <int Count>
__device__ __forceinline__ void add_from_lane(float (&sums)[Count], int distance) {
  for (float& sum : sums) sum += __shfl_xor_sync(kFullWarp, sum, distance);
}

// Each has shared memory of its own, which the next barrier frees again.
enum class RowSum { kValues, kSquares, kProjections };

inline constexpr int kMostWarps = kMostNormThreads / kWarpSize;

// One array, so that one address serves a thread for all sums. The last RowSum has two.
__device__ __forceinline__ float* of_warps(int sum) {
  __shared__ float sums[static_cast<int>(RowSum::kProjections) + 2][kMostWarps];
  return sums[sum];
}

// The whole block calls this, and all of a row's threads get the same bits.
template <RowSum Which, int Count>
__device__ __forceinline__ void sum_over_row(float (&sums)[Count]) {
  constexpr int kFirst = static_cast<int>(Which);
  if (blockDim.x < kWarpSize) {
    for (int distance = blockDim.x / 2; distance > 0; distance /= 2) add_from_lane(sums, distance);
    return;
  }
  unrolled<ceil_log2(kWarpSize)>([&](int step) { add_from_lane(sums, 1 << step); });
  const int warps = blockDim.x / kWarpSize, first = threadIdx.y * warps, other = threadIdx.x % kMostWarps;
  if (warps == 1) return;
  if (threadIdx.x % kWarpSize == 0)
    unrolled<Count>([&](int i) { of_warps(kFirst + i)[first + threadIdx.x / kWarpSize] = sums[i]; });
  __syncthreads();
  unrolled<Count>([&](int i) { sums[i] = other < warps ? of_warps(kFirst + i)[first + other] : 0.0f; });
  unrolled<ceil_log2(kMostWarps)>([&](int step) { add_from_lane(sums, 1 << step); });
}

template <RowSum Which>
__device__ __forceinline__ float sum_over_row(float value) {
  float sums[] = {value};
  sum_over_row<Which>(sums);
  return sums[0];
}

}  // namespace quantops::cuda::backward
