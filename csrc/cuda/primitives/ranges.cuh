// The range of a group's values, over a thread, part of a warp or a block.
#pragma once

#include "cuda/primitives/chunk.cuh"

namespace quantops::cuda {

// Running ranges of the values in each position of a packed word, without unpacking it.
// It starts as `= {}`, and has no constructor so that it can lie in shared memory.
template <class T, bool HasZeroPoint>
class PackedRange {
 public:
  __device__ __forceinline__ void add(uint32_t word) {
    if constexpr (HasZeroPoint) {
      // As integers, the signed maximum is the largest positive value and the unsigned one the most negative.
      above_ =
          T::kBits == 16 ? __vmaxs2(above_, word) : max(static_cast<int>(above_), static_cast<int>(word));
      below_ = T::kBits == 16 ? __vmaxu2(below_, word) : max(below_, word);
    } else {
#if __CUDA_ARCH__ >= 860
      // The sign bits that these leave are masked at the end.
      if constexpr (T::kId == DType::kBF16)
        asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(above_) : "r"(word));
      else if constexpr (T::kId == DType::kF16)
        asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(above_) : "r"(word));
      else
        above_ = max(above_, word & ~kSigns);
#else
      above_ = T::kBits == 16 ? __vmaxu2(above_, word & ~kSigns) : max(above_, word & ~kSigns);
#endif
    }
  }

  template <int N>
  __device__ __forceinline__ void add(const Chunk<T, N>& chunk) {
    for (const uint32_t word : chunk.words.at) add(word);
  }

  // The extremes of a range are values within it.
  __device__ __forceinline__ void merge(const PackedRange& other) {
    add(other.above_);
    if constexpr (HasZeroPoint) add(other.below_);
  }

  __device__ __forceinline__ PackedRange of_lane(int distance) const {
    PackedRange other = {};
    other.above_ = __shfl_xor_sync(kFullWarp, above_, distance);
    if constexpr (HasZeroPoint) other.below_ = __shfl_xor_sync(kFullWarp, below_, distance);
    return other;
  }

  __device__ __forceinline__ Range at(int position) const {
    float above[kPerWord<T>], below[kPerWord<T>];
    T::unpack(above_ & ~kSigns, above);
    if constexpr (!HasZeroPoint) return {to_bits(above[position]), 0};
    T::unpack((T::kBits == 16 ? __vmaxu2(below_, kSigns) : max(below_, kSigns)) & ~kSigns, below);
    return {to_bits(above[position]), to_bits(below[position])};
  }

  __device__ __forceinline__ Range total() const {
    Range range = at(0);
    if constexpr (kPerWord<T> == 2) range.merge(at(1));
    return range;
  }

 private:
  static constexpr uint32_t kSigns = T::kBits == 16 ? 0x80008000 : 0x80000000;
  uint32_t above_, below_;
};

template <bool HasZeroPoint, class T, int N>
__device__ __forceinline__ Range range_of(const Chunk<T, N>& chunk) {
  PackedRange<T, HasZeroPoint> range = {};
  range.add(chunk);
  return range.total();
}

template <bool HasZeroPoint>
__device__ __forceinline__ void merge_with_lane(Range& range, int distance) {
  range.above = max(range.above, __shfl_xor_sync(kFullWarp, range.above, distance));
  if constexpr (HasZeroPoint)
    range.below = max(range.below, __shfl_xor_sync(kFullWarp, range.below, distance));
}

// Over aligned runs of `lanes` threads, a power of two. The whole warp calls it.
template <bool HasZeroPoint>
__device__ __forceinline__ Range merge_lanes(Range range, int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    merge_with_lane<HasZeroPoint>(range, distance);
  }
  return range;
}

template <bool HasZeroPoint>
__device__ __forceinline__ Range merge_warp(Range range) {
#if __CUDA_ARCH__ >= 800
  return {__reduce_max_sync(kFullWarp, range.above),
          HasZeroPoint ? __reduce_max_sync(kFullWarp, range.below) : 0};
#else
  return merge_lanes<HasZeroPoint>(range, kWarpSize);
#endif
}

// Over a one-dimensional block of whole warps. Two calls need a barrier between them.
template <bool HasZeroPoint>
__device__ __forceinline__ Range merge_block(Range range) {
  __shared__ uint32_t above[kWarpSize], below[HasZeroPoint ? kWarpSize : 1];
  const unsigned warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  range = merge_warp<HasZeroPoint>(range);
  if (lane == 0) {
    above[warp] = range.above;
    if constexpr (HasZeroPoint) below[warp] = range.below;
  }
  __syncthreads();
  const unsigned source = lane < blockDim.x / kWarpSize ? lane : 0;
  return merge_warp<HasZeroPoint>({above[source], HasZeroPoint ? below[source] : 0});
}

}  // namespace quantops::cuda
