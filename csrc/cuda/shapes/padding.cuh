// Blocks past a grid's own, which clear the padding of a scale tensor.
#pragma once

#include "cuda/launch.cuh"

namespace quantops::cuda {

struct PaddingBlocks {
  uint32_t first_block = UINT32_MAX;
  ScalePadding padding;

  // Returns the size of the whole grid.
  template <class Sink>
  int64_t append(const Sink& sink, int64_t blocks, int threads) {
    if constexpr (Sink::kHasGroups) padding = sink.padding;
    first_block = static_cast<uint32_t>(blocks);
    return blocks + ceil_div(padding.pieces(), threads);
  }

  __device__ __forceinline__ bool run(NextKernel next) const {
    if (__builtin_expect(blockIdx.x < first_block, 1)) return false;
    const int64_t piece =
        (int64_t{blockIdx.x - first_block} * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    wait_for_earlier_kernels(next);
    if (piece < padding.pieces()) padding.clear(piece);
    return true;
  }
};

}  // namespace quantops::cuda
