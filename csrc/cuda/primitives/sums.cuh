// A row's sum, of values or of squares. They are summed in runs of four, and the runs in a balanced tree in
// index order. That tree is the same for every chunk size and thread count, so a row's bytes do not depend on
// the batch or the sink.
#pragma once

#include "cuda/primitives/chunk.cuh"

namespace quantops::cuda {

template <int Count>
__device__ __forceinline__ float sum_in_order(const float* values) {
  if constexpr (Count == 1) {
    return values[0];
  } else {
    constexpr int kLeft = 1 << (ceil_log2(Count) - 1);
    return sum_in_order<kLeft>(values) + sum_in_order<Count - kLeft>(values + kLeft);
  }
}

template <class T, int N>
__device__ __forceinline__ float sum_of_squares(const Chunk<T, N>& chunk) {
  const Floats<N> values = chunk.widen();
  float runs[N / 4];
  for (int run = 0; run < N / 4; ++run) {
    const float* v = values.at + 4 * run;
    runs[run] = fmaf(v[3], v[3], fmaf(v[2], v[2], fmaf(v[1], v[1], v[0] * v[0])));
  }
  return sum_in_order<N / 4>(runs);
}

template <int N>
__device__ __forceinline__ float sum_of_values(const Chunk<F32, N>& chunk) {
  return sum_in_order<N>(chunk.widen().at);
}

// Numbers a kernel's sums over a block, so that each has shared memory of its own.
template <int Number>
struct Round {};

// Over aligned runs of `lanes` threads, a power of two. The whole warp calls it.
__device__ __forceinline__ float sum_lanes(float sum, int lanes, int first_distance = 1) {
#pragma unroll
  for (int distance = first_distance; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    sum += __shfl_xor_sync(kFullWarp, sum, distance);
  }
  return sum;
}

// The same for several sums, whose shuffles overlap.
template <int Count>
__device__ __forceinline__ void sum_each_over_lanes(float (&sums)[Count], int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    for (float& sum : sums) sum += __shfl_xor_sync(kFullWarp, sum, distance);
  }
}

// Sums each of `sums` over a warp, and returns number `lane % Count`. At each of the first steps a lane
// passes half of its sums to a neighbour and takes over the other half, which saves shuffles.
template <int Count>
__device__ __forceinline__ float sum_each_over_warp(const float (&sums)[Count], int distance = 1) {
  if constexpr (Count == 1) {
    return sum_lanes(sums[0], kWarpSize, distance);
  } else {
    const bool is_odd = threadIdx.x & distance;
    float kept[Count / 2];
    for (int i = 0; i < Count / 2; ++i) {
      kept[i] = (is_odd ? sums[2 * i + 1] : sums[2 * i]) +
                __shfl_xor_sync(kFullWarp, is_odd ? sums[2 * i] : sums[2 * i + 1], distance);
    }
    return sum_each_over_warp(kept, 2 * distance);
  }
}

// Over a one-dimensional block of whole warps. In index order come a warp's first sums,
// then its second ones and so on, and then the next warp's.
template <int Count, int Number>
__device__ __forceinline__ float sum_block(const float (&sums)[Count], Round<Number>) {
  static_assert(Count <= 4);
  __shared__ float4 of_warps[kWarpSize];  // padded with zeros to a multiple of four
  const unsigned warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const unsigned count = blockDim.x / kWarpSize * Count;
  float* parts = reinterpret_cast<float*>(of_warps);
  if (Count != 4 && threadIdx.x < -count % 4) parts[count + threadIdx.x] = 0;
  float padded[1 << ceil_log2(Count)] = {};
  for (int j = 0; j < Count; ++j) padded[j] = sums[j];
  const float sum = sum_each_over_warp(padded);
  if (lane < Count) parts[warp * Count + lane] = sum;
  __syncthreads();
  // Eight lanes mostly suffice. Every eight then do the same, with fewer shuffles.
  const unsigned lanes = Count == 1 || count <= 32 ? 8 : kWarpSize, part = lane & (lanes - 1);
  const float4 four = of_warps[4 * part < count ? part : 0];
  return sum_lanes(4 * part < count ? (four.x + four.y) + (four.z + four.w) : 0.0f, lanes);
}

}  // namespace quantops::cuda
