// The GEMM for a small M, which takes about as long as reading the weights does.
#pragma once

#include "cuda/gemm/sm80/mainloop.cuh"

namespace quantops::cuda::gemm::sm80 {

// The rows of an M tile, in x and in the output.
struct AdjacentRows {
  static constexpr uint32_t expert = 0;
  static constexpr bool kIsOftenShort = false;
  DenseRows x;
  uint32_t first, count;

  __device__ __forceinline__ uint32_t output_row(uint32_t row) const { return first + row; }

  // Goes through x from one row and byte on.
  struct Cursor {
    const char* start;
    int64_t stride;

    __device__ __forceinline__ const char* address() const { return start; }
    __device__ __forceinline__ void advance(int rows, size_t bytes = 0) { start += bytes + rows * stride; }
  };

  __device__ __forceinline__ Cursor cursor(uint32_t row, uint32_t byte) const {
    return {kept_in_registers(x.data + (first + row) * x.stride + byte), x.stride};
  }
};

template <Tile Id, class Weights>
__global__ void __maxnreg__(shape_of(Id).registers)
    mma_kernel(NextKernel next, const __grid_constant__ Schedule schedule,
               const __grid_constant__ DenseRows x, const __grid_constant__ Weights weights,
               const __grid_constant__ Epilogue<typename Weights::Value> epilogue) {
  extern __shared__ __align__(128) char shared[];
  const uint32_t n_tile = schedule.by_m_tiles.divide(blockIdx.x);
  const uint32_t first_m = (blockIdx.x - n_tile * schedule.m_tiles) * schedule.tile_m;
  const AdjacentRows rows = {x, first_m, min(schedule.tile_m, schedule.m - first_m)};
  run_cta<Id>(shared, schedule, rows, n_tile, weights, epilogue, [next] { wait_for_earlier_kernels(next); });
}

}  // namespace quantops::cuda::gemm::sm80
