// The router's kernel. A warp takes a token, and lane i has experts i, i + 32 and so on.
#include "cuda/primitives/chunk.cuh"
#include "cuda/routing/launch.h"
#include "quantops/scores.h"

namespace quantops::cuda::routing {
namespace {

static_assert(kPartialSums == kWarpSize);

__device__ __forceinline__ uint32_t lane() { return threadIdx.x % kWarpSize; }

__device__ __forceinline__ float warp_sum(float value) {
  for (int half = kWarpSize / 2; half > 0; half /= 2) value += __shfl_xor_sync(kFullWarp, value, half);
  return value;
}

__device__ __forceinline__ uint32_t warp_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kFullWarp, value);
#else
  for (int half = kWarpSize / 2; half > 0; half /= 2)
    value = max(value, __shfl_xor_sync(kFullWarp, value, half));
  return value;
#endif
}

__device__ __forceinline__ float warp_max(float value) {
  const uint32_t key = warp_max(sort_key(value));
  return from_bits(key >> 31 ? key & kMagnitudeMask : ~key);
}

struct Candidate {
  uint32_t key = kNoKey, expert = 0;

  // Offers come in order of their experts, so the first of equals stays.
  __device__ __forceinline__ void offer(uint32_t its_key, uint32_t its_expert) {
    if (its_key > key) key = its_key, expert = its_expert;
  }

  __device__ __forceinline__ Candidate best_of_warp() const {
    const uint32_t best = warp_max(key);
    return {best, ~warp_max(key == best ? ~expert : 0u)};
  }
};

// A row of one of the float types.
struct FloatRow {
  // With `dtype` first, as in TopK, nvcc 13.0 reads both members from the kernel's parameter.
  const char* data;
  DType dtype;

  __device__ __forceinline__ float operator[](uint32_t col) const {
    return load_row_value<FloatTypes>(dtype, data + int64_t{col} * bytes_of(dtype));
  }

  // This lane's codes. Those past the end repeat the last, so that no load waits for a branch.
  template <int Count>
  __device__ __forceinline__ Words<Count> fetch(uint32_t cols) const {
    Words<Count> codes;
    const auto col = [&](int i) { return min(lane() + i * kWarpSize, cols - 1); };
    if (dtype == DType::kF32)
      unrolled<Count>([&](int i) { codes.at[i] = global_at<uint32_t>(data + 4 * col(i)); });
    else
      unrolled<Count>([&](int i) { codes.at[i] = global_at<uint16_t>(data + 2 * col(i)); });
    return codes;
  }

  __device__ __forceinline__ float decode(uint32_t code) const {
    return dtype == DType::kF16 ? decode_one<F16>(code) : from_bits(code << (dtype == DType::kBF16 ? 16 : 0));
  }
};

// Hands out a token's experts from the best down, with every key in a register.
template <int Count>
class Ranking {
 public:
  __device__ __forceinline__ Ranking(const TopK& top, FloatRow logits, FloatRow bias) : scorer{top.score} {
    const auto exists = [&](int i) { return lane() + i * kWarpSize < static_cast<uint32_t>(top.experts); };
    const Words<Count> codes = logits.fetch<Count>(top.experts);
    const Words<Count> biases = bias.data != nullptr ? bias.fetch<Count>(top.experts) : Words<Count>{};
    Floats<Count> values;
    unrolled<Count>([&](int i) { values.at[i] = logits.decode(codes.at[i]); });
    if (top.score == Score::kSoftmax) {
      float largest = -kInfinity, total = 0;
      unrolled<Count>([&](int i) { largest = fmaxf(largest, values.at[i]); });
      scorer.largest = warp_max(largest);
      unrolled<Count>([&](int i) {
        const float term = scorer.term(values.at[i]);
        total += exists(i) ? term : 0.0f;
      });
      scorer.total = warp_sum(total);
    }
    if (bias.data != nullptr)
      unrolled<Count>([&](int i) { values.at[i] = scorer(values.at[i]) + bias.decode(biases.at[i]); });
    unrolled<Count>([&](int i) { keys_[i] = exists(i) ? sort_key(values.at[i]) : kNoKey; });
  }

  __device__ __forceinline__ uint32_t take() {
    Candidate own;
    unrolled<Count>([&](int i) { own.offer(keys_[i], i * kWarpSize); });
    own.expert += lane();
    const uint32_t expert = own.best_of_warp().expert, place = expert - lane();
    unrolled<Count>(
        [&](int i) { keys_[i] = place == static_cast<uint32_t>(i * kWarpSize) ? kNoKey : keys_[i]; });
    return expert;
  }

  Scorer scorer;

 private:
  uint32_t keys_[Count];
};

// The same for any number of experts. Each turn finds the best of those that rank below the last one.
template <>
class Ranking<0> {
 public:
  __device__ __forceinline__ Ranking(const TopK& top, FloatRow logits, FloatRow bias)
      : scorer{top.score}, experts_(top.experts), logits_(logits), bias_(bias) {
    if (top.score != Score::kSoftmax) return;
    float largest = -kInfinity, total = 0;
    for (uint32_t i = lane(); i < experts_; i += kWarpSize) largest = fmaxf(largest, logits[i]);
    scorer.largest = warp_max(largest);
    for (uint32_t i = lane(); i < experts_; i += kWarpSize) total += scorer.term(logits[i]);
    scorer.total = warp_sum(total);
  }

  __device__ __forceinline__ uint32_t take() {
    Candidate own;
    for (uint32_t i = lane(); i < experts_; i += kWarpSize) {
      const uint32_t key = sort_key(bias_.data != nullptr ? scorer(logits_[i]) + bias_[i] : logits_[i]);
      if (key < last_.key || (key == last_.key && i > last_.expert)) own.offer(key, i);
    }
    last_ = own.best_of_warp();
    return last_.expert;
  }

  Scorer scorer;

 private:
  uint32_t experts_;
  FloatRow logits_, bias_;
  Candidate last_ = {~0u};
};

template <int Count>
__global__ void __launch_bounds__(kThreads, blocks_with_registers(kThreads, Count > 16 ? 128 : 64))
    top_k_kernel(NextKernel next, const __grid_constant__ TopK top) {
  const int64_t token = int64_t{blockIdx.x} * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  const FloatRow logits = {top.logits.at(token), top.dtype};
  char *weights = top.weights.at(token), *indices = top.indices.at(token);
  wait_for_earlier_kernels(next);
  if (token >= top.tokens) return;

  Ranking<Count> ranking(top, logits, {top.bias.rows.data, top.bias.dtype});
  // Lane i keeps choices i, i + 32 and so on. The weight of its last one stays in a register.
  const uint32_t k = top.k;
  uint32_t slot = lane();
  float weight = 0, sum = 0;
  for (uint32_t first = 0; first < k; first += kWarpSize) {
    const uint32_t count = min(k - first, uint32_t{kWarpSize});
    uint32_t expert = 0;
#pragma unroll 1
    for (uint32_t j = 0; j < count; ++j) {
      const uint32_t taken = ranking.take();
      expert = j == lane() ? taken : expert;
    }
    if (lane() < count) {
      if (first != 0) global_at<float>(weights + 4 * int64_t{slot}) = weight;
      slot = first + lane();
      global_at<uint32_t>(indices + 4 * int64_t{slot}) = expert;
      weight = ranking.scorer(logits[expert]);
      sum += weight;
    }
  }

  sum = warp_sum(sum);
  const float divisor = top.renormalizes && sum != 0 ? sum : 1.0f;
  if (slot < k) global_at<float>(weights + 4 * int64_t{slot}) = weight / divisor;
#pragma unroll 1
  for (uint32_t j = lane(); j < slot; j += kWarpSize) global_at<float>(weights + 4 * int64_t{j}) /= divisor;
}

}  // namespace

void launch(const TopK& top, const TopKPlan& plan, const Stream& stream) {
  switch (plan.per_lane) {
    case PerLane::k4:
      return stream.launch(plan.shape, top_k_kernel<4>, top);
    case PerLane::k8:
      return stream.launch(plan.shape, top_k_kernel<8>, top);
    case PerLane::k16:
      return stream.launch(plan.shape, top_k_kernel<16>, top);
    case PerLane::k32:
      return stream.launch(plan.shape, top_k_kernel<32>, top);
    case PerLane::kAny:
      return stream.launch(plan.shape, top_k_kernel<0>, top);
  }
}

}  // namespace quantops::cuda::routing
