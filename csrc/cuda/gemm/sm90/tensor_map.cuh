// Describes a matrix to TMA. The driver's function is looked up, so that the library loads without a driver.
#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>

#include "info/errors.cuh"

namespace quantops::cuda::gemm::sm90 {

struct Matrix {
  char* data;
  int64_t stride, rows, columns;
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
CUtensorMap tensor_map(const Matrix& matrix, uint32_t box_rows, uint32_t box_columns) {
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(matrix.columns), static_cast<cuuint64_t>(matrix.rows)};
  const cuuint64_t stride = matrix.rows == 1 ? matrix.columns * sizeof(Element) : matrix.stride;
  const cuuint32_t box[] = {box_columns, box_rows}, element_strides[] = {1, 1};
  CUtensorMap map;
  const CUresult status = tensor_map_encoder()(
      &map, sizeof(Element) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
      matrix.data, sizes, &stride, box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE,
      box_columns * sizeof(Element) == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("the CUDA driver refused a tensor map, with error " + std::to_string(status));
  return map;
}

}  // namespace quantops::cuda::gemm::sm90
