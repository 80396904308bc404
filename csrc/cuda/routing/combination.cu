// The weighted sum over a token's experts. A thread makes one chunk of the output.
#include "cuda/primitives/chunk.cuh"
#include "cuda/routing/launch.h"

namespace quantops::cuda::routing {
namespace {

// Loads that a thread has in flight. Nearly every model's k fits.
constexpr int kAtOnce = 8;

template <bool IsAligned>
__device__ __forceinline__ char* row_of(const Rows& rows, int64_t row) {
  return IsAligned ? rows.data + row * rows.stride : rows.at(row);
}

template <class T, bool IsAligned>
__global__ void __launch_bounds__(kThreads)
    combination_kernel(NextKernel next, const __grid_constant__ Combination sum, int64_t chunks_per_token,
                       Divider64 by_token) {
  constexpr int N = kChunkBytes / (T::kBits / 8), kBatch = IsAligned ? kAtOnce : 1;
  const int64_t chunk = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t token = by_token.divide(chunk), col = (chunk - token * chunks_per_token) * N;
  const int bytes = IsAligned ? kChunkBytes : Chunk<T, N>::bytes(count_before<N>(sum.cols, col));
  const char* weights = row_of<IsAligned>(sum.weights, token);
  char* output = row_of<IsAligned>(sum.output, token) + byte_offset<T>(col);
  wait_for_earlier_kernels(next);
  if (token >= sum.tokens) return;

  Floats<N> totals = {};
#pragma unroll 1
  for (int64_t first = 0; first < sum.k; first += kBatch) {
    const int count = count_before<kBatch>(sum.k, first);
    const char* x = row_of<IsAligned>(sum.x, token * sum.k + first) + byte_offset<T>(col);
    // Past the end both factors are zero, which changes no sum that started from +0.
    Chunk<T, N> values[kBatch];
    unrolled<kBatch>([&](int j) {
      values[j] = {load_words<IsAligned, kChunkBytes / 4>(x, j < count ? bytes : 0)};
      x = kept_in_registers(x + sum.x.stride);
    });
    float factors[kBatch];
    if (T::kBits == 32 || sum.weight_dtype == DType::kF32) {
      unrolled<kBatch>([&](int j) { factors[j] = j < count ? global_at<float>(weights + 4 * j) : 0; });
      weights += 4 * kBatch;
    } else {
      unrolled<kBatch>(
          [&](int j) { factors[j] = decode_one<T>(j < count ? global_at<uint16_t>(weights + 2 * j) : 0); });
      weights += 2 * kBatch;
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      // Adding those zeros would cost a small k more time than its memory does.
      if ((j == 2 || j == 4) && j >= count) break;
      const Floats<N> widened = values[j].widen();
      unrolled<N>([&](int i) { totals.at[i] += widened.at[i] * factors[j]; });
    }
  }
  store_words<IsAligned>(output, bytes, Chunk<T, N>::narrow(totals).words);
}

}  // namespace

void launch(const Combination& sum, const CombinationPlan& plan, const Stream& stream) {
  select(FloatTypes{}, sum.dtype, [&]<class T>(T) {
    stream.launch(plan.shape, plan.is_aligned ? combination_kernel<T, true> : combination_kernel<T, false>,
                  sum, plan.chunks_per_token, Divider64(plan.chunks_per_token));
  });
}

}  // namespace quantops::cuda::routing
