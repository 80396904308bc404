// From float32 accumulators to the output: the global scale, the bias and one rounding.
#pragma once

#include "cuda/primitives/chunk.cuh"
#include "quantops/grouped_gemm.h"

namespace quantops::cuda::gemm {

template <class T>
class Epilogue {
 public:
  // What one column of the output needs from memory. A mainloop loads it early, to hide the latency.
  struct Column {
    float global_scale = 1, bias = 0;
  };

  // A dequantizer's values are the weights times `weight_factor`, a power of two, and times the global scale.
  Epilogue(const Gemm& gemm, float weight_factor, const GroupedGemm::Strides& strides = {})
      : given_(gemm.epilogue),
        global_scale_(gemm.weights.global_scale),
        unscale_(1 / weight_factor),
        global_scale_stride_(strides.global_scale),
        bias_stride_(strides.bias) {}

  __device__ __forceinline__ Column load(uint32_t n, uint32_t expert) const {
    GlobalScale global_scale = global_scale_;
    if (global_scale.is_present()) global_scale.rows.data += expert * global_scale_stride_;
    Column column = {global_scale.at(n)};
    const Broadcast& bias = given_.bias;
    if (bias.is_present())
      column.bias = load_row_value<List<T, F32>>(
          bias.dtype, bias.rows.data + expert * bias_stride_ + size_t{n} * (bias.dtype == T::kId ? 2 : 4));
    return column;
  }

  // The function from a column's accumulator to its result.
  __device__ __forceinline__ auto output_op(Column column) const {
    // Two factors, because the inverse of a global scale has room for only this much of the other.
    constexpr float kShare = 128;
    const bool is_global = global_scale_.is_present();
    const float first = is_global ? unscale_ / kShare : 1;
    const float second = !is_global                                 ? unscale_
                         : Nvfp4Rule::is_valid(column.global_scale) ? kShare / column.global_scale
                                                                    : from_bits(kNanBits);
    return [=](float accumulator) { return fmaf(accumulator * first, second, column.bias); };
  }

  __device__ __forceinline__ char* output_at(uint32_t m, uint32_t n) const {
    return given_.output.at<T>(m, n);
  }
  __device__ __forceinline__ int64_t output_stride() const { return given_.output.stride; }
  __device__ __forceinline__ bool has_aligned_pairs() const {
    return cuda::is_aligned<4>(given_.output.data) && given_.output.stride % 4 == 0;
  }

 private:
  Gemm::Epilogue given_;
  GlobalScale global_scale_;
  float unscale_;
  int64_t global_scale_stride_, bias_stride_;
};

}  // namespace quantops::cuda::gemm
