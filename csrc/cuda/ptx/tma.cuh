// The tensor memory accelerator, for boxes within a stack of matrices. What lies outside a matrix is read as
// zeros.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace quantops::cuda::ptx {

// `barrier` counts the box's bytes as they arrive.
__device__ __forceinline__ void cp_async_bulk_tensor(uint32_t shared, const CUtensorMap& map, uint32_t column,
                                                     uint32_t row, uint32_t matrix, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], "
      "[%5];" ::"r"(shared),
      "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(barrier)
      : "memory");
}

// Brings a box into L2.
__device__ __forceinline__ void cp_async_bulk_prefetch_tensor(const CUtensorMap& map, uint32_t column,
                                                              uint32_t row, uint32_t matrix) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(column),
               "r"(row), "r"(matrix));
}

__device__ __forceinline__ void prefetch_tensormap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

}  // namespace quantops::cuda::ptx
