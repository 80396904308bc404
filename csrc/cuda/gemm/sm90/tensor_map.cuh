// Describes a stack of matrices to TMA. The driver's function is looked up, so that the library loads without
// a driver.
#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>

#include "info/errors.cuh"

namespace quantops::cuda::gemm::sm90 {

struct Stack {
  char* data;
  int64_t row_stride, rows, columns;
  int64_t matrix_stride = 0, matrices = 1;
};

inline auto* tensor_map_encoder() {
  static void* const encoder = [] {
    constexpr int kFirstVersion = 12000;
    void* found = nullptr;
    if (!succeeded(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, kFirstVersion,
                                                    cudaEnableDefault)) ||
        found == nullptr)
      throw std::runtime_error("the CUDA driver has no cuTensorMapEncodeTiled");
    return found;
  }();
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encoder);
}

// A box's rows are 64 or 128 bytes long, and are swizzled over that length.
template <class Element>
CUtensorMap tensor_map(const Stack& stack, uint32_t box_rows, uint32_t box_columns) {
  const cuuint64_t rows = stack.rows, columns = stack.columns, matrices = stack.matrices,
                   sizes[] = {columns, rows, matrices};
  const cuuint64_t row_stride = rows == 1 ? columns * sizeof(Element) : stack.row_stride;
  const cuuint64_t strides[] = {row_stride, matrices == 1 ? rows * row_stride : stack.matrix_stride};
  const cuuint32_t box[] = {box_columns, box_rows, 1}, element_strides[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = tensor_map_encoder()(
      &map, sizeof(Element) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 3,
      stack.data, sizes, strides, box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE,
      box_columns * sizeof(Element) == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("the CUDA driver refused a tensor map, with error " + std::to_string(status));
  return map;
}

}  // namespace quantops::cuda::gemm::sm90
