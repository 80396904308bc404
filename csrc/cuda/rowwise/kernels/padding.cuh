// Blocks past a grid's own, which clear the padding of a scale tensor, or copy a static scale.
#pragma once

#include "cuda/primitives/threads.cuh"
#include "cuda/rowwise/plan/grids.h"

namespace quantops::cuda {

// Says whether this block is one of them.
__device__ __forceinline__ bool clears_padding(const PaddingBlocks& blocks, NextKernel next) {
  if (__builtin_expect(blockIdx.x < blocks.first_block, 1)) return false;
  const int64_t piece =
      (int64_t{blockIdx.x - blocks.first_block} * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  wait_for_earlier_kernels(next);
  if (piece < blocks.padding.pieces()) blocks.padding.clear(piece);
  return true;
}

// A block of its own does the copy, since every row may be skipped.
template <class Sink>
__device__ __forceinline__ bool serves_scale_tensor(const PaddingBlocks& blocks, const Sink& sink,
                                                    NextKernel next) {
  if constexpr (requires { sink.copy_scale(); }) {
    if (__builtin_expect(blockIdx.x < blocks.first_block, 1)) return false;
    wait_for_earlier_kernels(next);
    if (threadIdx.x + threadIdx.y == 0) sink.copy_scale();
    return true;
  } else {
    return Sink::kHasGroups && clears_padding(blocks, next);
  }
}

}  // namespace quantops::cuda
