// Blocks past a grid's own, which clear the padding of a scale tensor.
#pragma once

#include "cuda/plan/grids.h"
#include "cuda/primitives/threads.cuh"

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

}  // namespace quantops::cuda
