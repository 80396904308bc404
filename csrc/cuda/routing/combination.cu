// The weighted sum over a token's experts. A thread makes one chunk of the output.
#include "cuda/primitives/chunk.cuh"
#include "cuda/routing/launch.h"

namespace quantops::cuda::routing {
namespace {

// Loads that a thread has in flight. Nearly every model's k fits.
constexpr int kAtOnce = 8;

template <class T, bool IsAligned>
__global__ void __launch_bounds__(kThreads)
    combination_kernel(NextKernel next, Combination sum, int64_t chunks_per_token, Divider64 by_token) {
  constexpr int N = kChunkBytes / (T::kBits / 8), kBatch = IsAligned ? kAtOnce : 1;
  const int64_t chunk = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t token = by_token.divide(chunk), col = (chunk - token * chunks_per_token) * N;
  const Place<IsAligned> place = {token, col, IsAligned ? N : count_before<N>(sum.cols, col)};
  const char* weights = sum.weights.at(token);
  wait_for_earlier_kernels(next);
  if (token >= sum.tokens) return;

  Floats<N> totals = {};
#pragma unroll 1
  for (int64_t first = 0; first < sum.k; first += kBatch) {
    const int count = count_before<kBatch>(sum.k, first);
    const int64_t row = token * sum.k + first;
    const char* x = IsAligned ? sum.x.data + row * sum.x.stride + byte_offset<T>(col) : sum.x.at<T>(row, col);
    // Past the end both factors are zero, which changes no sum that started from +0.
    Chunk<T, N> values[kBatch];
    unrolled<kBatch>([&](int j) {
      values[j] =
          Chunk<T, N>::load(x + j * sum.x.stride, Place<IsAligned>{row, col, j < count ? place.count : 0});
    });
    float factors[kBatch];
    if (T::kBits == 32 || sum.weight_dtype == DType::kF32) {
      unrolled<kBatch>(
          [&](int j) { factors[j] = j < count ? global_at<float>(weights + 4 * (first + j)) : 0; });
    } else {
      unrolled<kBatch>([&](int j) {
        factors[j] = decode_one<T>(j < count ? global_at<uint16_t>(weights + 2 * (first + j)) : 0);
      });
    }
    unrolled<kBatch>([&](int j) {
      const Floats<N> widened = values[j].widen();
      unrolled<N>([&](int i) { totals.at[i] += widened.at[i] * factors[j]; });
    });
  }
  Chunk<T, N>::narrow(totals).store(sum.output, place);
}

}  // namespace

void launch(const Combination& sum, const CombinationPlan& plan, const Stream& stream) {
  select(FloatTypes{}, sum.dtype, [&]<class T>(T) {
    stream.launch(plan.shape, plan.is_aligned ? combination_kernel<T, true> : combination_kernel<T, false>,
                  sum, plan.chunks_per_token, Divider64(plan.chunks_per_token));
  });
}

}  // namespace quantops::cuda::routing
