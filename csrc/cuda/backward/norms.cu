// The norms' backward kernels. One wave of blocks takes turns at the rows, and a thread keeps to its columns.
#include "cuda/backward/choices.h"
#include "cuda/backward/launch.h"
#include "cuda/backward/norm_steps.cuh"

namespace quantops::cuda::backward {
namespace {

// A share of floats for each thread of the block, in shared memory.
class Stash {
 public:
  __device__ __forceinline__ void put(const Values& values) const {
    unrolled<kQuads>([&](int q) {
      const float* v = values.at + 4 * q;
      quad(q, threadIdx.x, threadIdx.y) = {v[0], v[1], v[2], v[3]};
    });
  }

  __device__ __forceinline__ Values get() const {
    Values values;
    unrolled<kQuads>([&](int q) {
      const float4 stored = quad(q, threadIdx.x, threadIdx.y);
      float* v = values.at + 4 * q;
      v[0] = stored.x, v[1] = stored.y, v[2] = stored.z, v[3] = stored.w;
    });
    return values;
  }

  // Adds up the shares of the threads that have the same columns. The result is valid where y is 0.
  __device__ __forceinline__ Values sum_down(Values values) const {
#pragma unroll 1
    for (int distance = 1; distance < blockDim.y; distance *= 2) {
      const int position = threadIdx.y & (2 * distance - 1);
      if (position == distance) put(values);
      __syncthreads();
      if (position != 0 || threadIdx.y + distance >= blockDim.y) continue;
      unrolled<kQuads>([&](int q) {
        const float4 other = quad(q, threadIdx.x, threadIdx.y + distance);
        float* v = values.at + 4 * q;
        v[0] += other.x, v[1] += other.y, v[2] += other.z, v[3] += other.w;
      });
    }
    __syncthreads();
    return values;
  }

 private:
  static constexpr int kQuads = kShare / 4;

  static __device__ __forceinline__ float4& quad(int q, int x, int y) {
    extern __shared__ float4 quads[];
    // A warp's are together, so that a thread's lie at constant distances.
    const unsigned thread = y * blockDim.x + x;
    return quads[(thread / kWarpSize * kQuads + q) * kWarpSize + thread % kWarpSize];
  }
};

__device__ __forceinline__ char* own_part(float* sums, int64_t cols) {
  return reinterpret_cast<char*>(sums + blockIdx.x * cols);
}

template <class T, class Sum, class Alignment, bool MayAdd, bool HasOptions>
constexpr int kRegisters =
    NormKernel{T::kId, Sum::kId, Alignment::kId, false, MayAdd, HasOptions}.registers();

// Reads each row once, and keeps it and the block's partial sums in registers.
template <class T, class Sum, class Alignment, bool MayAdd, bool HasOptions>
__global__ void __maxnreg__((kRegisters<T, Sum, Alignment, MayAdd, HasOptions>))
    norm_backward_kernel(NextKernel next, NormBackward pass, PartialSums sums, Width width) {
  using Steps = NormSteps<T, Sum, Alignment::kId, MayAdd>;
  // The others have no registers left for the next row, and twice the bytes in flight without it.
  constexpr bool kFetchesAhead = Alignment::kId && !(MayAdd && Sum::kBits == 32);
  const typename Steps::Columns share(0, pass.cols);
  const Stash stash;
  const int step = gridDim.x * blockDim.y;
  int64_t first_row = blockIdx.x * blockDim.y;
  wait_for_earlier_kernels(next);

  typename Steps::Inputs inputs;
  Chunk<T, kShare> fetched_gradient;
  const auto fetch = [&](int64_t which) {
    inputs = Steps::fetch(pass, share, which);
    fetched_gradient = Steps::fetch_gradient(pass, share, which);
  };
  if constexpr (kFetchesAhead) fetch(first_row + threadIdx.y);
  stash.put(Steps::weights(pass, share));
  Values to_weight = {}, to_bias = {};

  // Threads past the last row go on with zeros, because the whole block meets at barriers.
  for (; first_row < pass.rows; first_row += step) {
    const int64_t row = first_row + threadIdx.y;
    if constexpr (!kFetchesAhead) fetch(row);
    const Chunk<Sum, kShare> sum_gradient = Steps::fetch_sum_gradient(pass, share, row);
    Values values = inputs.rows(), gradient = fetched_gradient.widen();
    if constexpr (kFetchesAhead) fetch(row + step);

    if (HasOptions && pass.centers)
      Steps::centre(values, share, width.mean(sum_over_row<RowSum::kValues>(Steps::sum_of(values))));
    const float squares = sum_over_row<RowSum::kSquares>(Steps::squares_of(values));
    const float inverse = row < pass.rows ? width.inverse_deviation(squares, pass.eps) : 0.0f;
    unrolled<kShare>([&](int i) {
      values.at[i] *= inverse;
      to_weight.at[i] = fmaf(gradient.at[i], values.at[i], to_weight.at[i]);
      if constexpr (HasOptions) to_bias.at[i] += gradient.at[i];
    });
    if (!pass.wants_rows()) {
      __syncthreads();  // in place of the next sum's
      continue;
    }

    Steps::weigh(gradient, inverse, stash.get());
    float means[HasOptions ? 2 : 1] = {};
    Steps::project(means, gradient, values, width);
    sum_over_row<RowSum::kProjections>(means);
    Steps::store(pass, share, row, gradient, values, means, sum_gradient);
  }

  if (sums.of_weight != nullptr)
    share.template store<F32>(own_part(sums.of_weight, pass.cols), threadIdx.y == 0,
                              stash.sum_down(to_weight));
  if (HasOptions && sums.of_bias != nullptr)
    share.template store<F32>(own_part(sums.of_bias, pass.cols), threadIdx.y == 0, stash.sum_down(to_bias));
}

// Walks along a row once for each step, mostly in L2. The block's partial sums stay there too.
template <class T, class Sum, class Alignment>
__global__ void __maxnreg__((kRegisters<T, Sum, Alignment, true, true>))
    long_norm_backward_kernel(NextKernel next, NormBackward pass, PartialSums sums, Width width) {
  using Steps = NormSteps<T, Sum, Alignment::kId, true>;
  using Columns = typename Steps::Columns;
  wait_for_earlier_kernels(next);

  for (int64_t row = blockIdx.x; row < pass.rows; row += gridDim.x) {
    float mean = 0;
    // Calls body(share, centred values, gradient).
    const auto walk = [&](bool reads_gradient, auto body) {
#pragma unroll 1
      for (int64_t start = 0; start < pass.cols; start += kShare * blockDim.x) {
        const Columns share(start, pass.cols);
        const typename Steps::Inputs inputs = Steps::fetch(pass, share, row);
        const Values gradient = reads_gradient ? Steps::fetch_gradient(pass, share, row).widen() : Values{};
        Values values = inputs.rows();
        Steps::centre(values, share, mean);
        body(share, values, gradient);
      }
    };
    if (pass.centers) {
      float total = 0;
      walk(false,
           [&](const Columns&, const Values& values, const Values&) { total += Steps::sum_of(values); });
      mean = width.mean(sum_over_row<RowSum::kValues>(total));
    }
    float squares = 0;
    walk(false,
         [&](const Columns&, const Values& values, const Values&) { squares += Steps::squares_of(values); });
    const float inverse = width.inverse_deviation(sum_over_row<RowSum::kSquares>(squares), pass.eps);

    float means[2] = {};
    walk(true, [&](const Columns& share, Values values, Values gradient) {
      char *of_weight = own_part(sums.of_weight, pass.cols), *of_bias = own_part(sums.of_bias, pass.cols);
      const bool has_started = row != blockIdx.x;
      Values to_weight =
          share.template load<F32>(of_weight, has_started && sums.of_weight != nullptr).widen();
      Values to_bias = share.template load<F32>(of_bias, has_started && sums.of_bias != nullptr).widen();
      const Values weights = Steps::weights(pass, share);
      unrolled<kShare>([&](int i) {
        values.at[i] *= inverse;
        to_weight.at[i] = fmaf(gradient.at[i], values.at[i], to_weight.at[i]);
        to_bias.at[i] += gradient.at[i];
      });
      share.template store<F32>(of_weight, sums.of_weight != nullptr, to_weight);
      share.template store<F32>(of_bias, sums.of_bias != nullptr, to_bias);
      Steps::weigh(gradient, inverse, weights);
      Steps::project(means, gradient, values, width);
    });
    if (!pass.wants_rows()) {
      __syncthreads();  // in place of the next sum's
      continue;
    }

    sum_over_row<RowSum::kProjections>(means);
    walk(true, [&](const Columns& share, Values values, Values gradient) {
      const Chunk<Sum, kShare> sum_gradient = Steps::fetch_sum_gradient(pass, share, row);
      for (float& value : values.at) value *= inverse;
      Steps::weigh(gradient, inverse, Steps::weights(pass, share));
      Steps::store(pass, share, row, gradient, values, means, sum_gradient);
    });
  }
}

// The first blocks take the weight's columns, and the others the bias's.
__global__ void __launch_bounds__(kWarpSize* kThreadsPerColumn)
    column_sums_kernel(NextKernel next, PartialSums sums, ColumnSums to_weight, ColumnSums to_bias,
                       int64_t cols) {
  constexpr int kInFlight = 8;
  __shared__ float of_threads[kThreadsPerColumn][kWarpSize];
  const int64_t weight_blocks = to_weight.is_wanted() ? ceil_div(cols, kWarpSize) : 0;
  const bool is_weight = blockIdx.x < weight_blocks;
  const int64_t col = (blockIdx.x - (is_weight ? 0 : weight_blocks)) * kWarpSize + threadIdx.x;
  const float* column = (is_weight ? sums.of_weight : sums.of_bias) + col;
  wait_for_earlier_kernels(next);

  float sum = 0;
  for (int first = threadIdx.y; first < sums.parts && col < cols; first += kInFlight * kThreadsPerColumn) {
    float terms[kInFlight];
    unrolled<kInFlight>([&](int i) {
      const int part = first + i * kThreadsPerColumn;
      terms[i] = part < sums.parts ? column[part * cols] : 0.0f;
    });
    for (const float term : terms) sum += term;
  }
  of_threads[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || col >= cols) return;
  unrolled<kThreadsPerColumn - 1>([&](int i) { sum += of_threads[i + 1][threadIdx.x]; });
  const ColumnSums result = is_weight ? to_weight : to_bias;
  try_select(FloatTypes{}, result.dtype, [&]<class Type>(Type) {
    using Code = std::conditional_t<Type::kBits == 32, uint32_t, uint16_t>;
    reinterpret_cast<Code*>(result.data)[col] = static_cast<Code>(encode_one<Type>(sum));
  });
}

using Kernel = void (*)(NextKernel, NormBackward, PartialSums, Width);

template <class T, class Sum, class Alignment>
Kernel instance_of(const NormKernel& kernel) {
  if (kernel.is_long) return long_norm_backward_kernel<T, Sum, Alignment>;
  if constexpr (Alignment::kId) {
    if constexpr (std::is_same_v<T, Sum>) {
      if (!kernel.may_add && kernel.has_options) return norm_backward_kernel<T, Sum, Alignment, false, true>;
      if (!kernel.may_add) return norm_backward_kernel<T, Sum, Alignment, false, false>;
    }
    if (!kernel.has_options) return norm_backward_kernel<T, Sum, Alignment, true, false>;
  }
  return norm_backward_kernel<T, Sum, Alignment, true, true>;
}

}  // namespace

void launch(const NormBackward& pass, const NormPlan& plan, const PartialSums& sums, const Stream& stream) {
  select(FloatTypes{}, plan.kernel.dtype, [&]<class T>(T) {
    select(Alignments{}, plan.kernel.is_aligned, [&]<class Alignment>(Alignment) {
      const Kernel kernel = plan.kernel.sum_dtype == T::kId ? instance_of<T, T, Alignment>(plan.kernel)
                                                            : instance_of<T, F32, Alignment>(plan.kernel);
      stream.launch(plan.shape, kernel, pass, sums, Width(pass.cols));
    });
  });
  if (plan.adding)
    stream.launch(*plan.adding, column_sums_kernel, sums, pass.to_weight, pass.to_bias, pass.cols);
}

}  // namespace quantops::cuda::backward
