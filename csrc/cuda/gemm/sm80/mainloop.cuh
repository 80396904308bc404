// One CTA's work in the mma.sync kernel.
//
// The weights are mma.sync's 16-row A operand, dequantized in registers, and x is its 8-column B operand. The
// warps along threadIdx.x split K, and add their accumulators in a fixed order. Those along threadIdx.y have
// weights of their own, and share x.
//
// Both operands come through a cp.async pipeline in shared memory. Loaded into registers, x would wait behind
// the weights for as long as those take to come from memory.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/sm80/dequantizer.cuh"
#include "cuda/gemm/sm80/loaders.cuh"
#include "cuda/ptx/mma.cuh"

namespace quantops::cuda::gemm::sm80 {

// Adds up the accumulators of the warps that split K. Each thread then finishes a few rows of the column that
// `column` describes. The whole CTA calls it.
template <int MFragments, int NFragments, class T, class Rows>
__device__ __forceinline__ void reduce_and_store(const float (&accumulators)[MFragments][NFragments][4],
                                                 char* shared, const Schedule& schedule,
                                                 const Epilogue<T>& epilogue,
                                                 typename Epilogue<T>::Column column, const Rows& rows,
                                                 uint32_t n) {
  constexpr int kTileN = 16 * NFragments;
  using Partial = float[8 * MFragments][kTileN + kAccumulatorPadding];
  const uint32_t lane = threadIdx.x % kWarpSize, warps_k = blockDim.x / kWarpSize;
  Partial* partials = reinterpret_cast<Partial*>(shared) + threadIdx.y * warps_k;
  __syncthreads();
  unrolled<MFragments>([&](int fragment) {
    unrolled<4 * NFragments>([&](int i) {
      partials[threadIdx.x / kWarpSize][8 * fragment + lane % 4 * 2 + i % 2][i / 2 * 8 + lane / 4] =
          accumulators[fragment][i / 4][i % 4];
    });
  });
  __syncthreads();

  const uint32_t count = n < schedule.n ? rows.count : 0;
  const auto finish = epilogue.output_op(column);
#pragma unroll 1
  for (uint32_t row = threadIdx.x / kTileN; row < count; row += blockDim.x / kTileN) {
    float total = 0;
#pragma unroll 4
    for (uint32_t warp = 0; warp < warps_k; ++warp) total += partials[warp][row][threadIdx.x % kTileN];
    global_at<uint16_t>(epilogue.output_at(rows.output_row(row), n)) = encode_one<T>(finish(total));
  }
}

// `wait` is for a kernel that has not yet waited for the one before. It is called once the addresses are
// worked out.
template <Tile Id, class Weights, class Rows, class Wait>
__device__ __forceinline__ void multiply_tile(char* shared, const Schedule& schedule, const Rows& rows,
                                              uint32_t n_tile, const Weights& weights,
                                              const Epilogue<typename Weights::Value>& epilogue, Wait wait) {
  using T = typename Weights::Value;
  constexpr WarpTile kTile = shape_of(Id);
  constexpr int kMFragments = kTile.m / 8, kNFragments = kTile.n / 16;
  const uint32_t first_n = (n_tile * blockDim.y + threadIdx.y) * kTile.n;
  const uint32_t warp_k = threadIdx.x / kWarpSize, warps_k = blockDim.x / kWarpSize;
  const WeightLoader<kNFragments, Weights> weight_loader(schedule, weights, first_n);
  const XLoader<typename Weights::Element, kTile.x_copies, Rows::kIsOftenShort, Rows> x_loader(schedule,
                                                                                               rows);
  char* const staged_weights = shared + (threadIdx.y * warps_k + warp_k) * weight_loader.kBytes;
  char* const staged_x =
      shared + blockDim.y * warps_k * weight_loader.kBytes + warp_k * schedule.tile_m * x_loader.kRowBytes;
  const uint32_t iteration_vectors = warps_k * kKTileVectors;
  const auto load_stage = [&](uint32_t vector, uint32_t stage) {
    weight_loader.load_async(staged_weights + stage, vector);
    x_loader.load_async(staged_x + stage, vector);
    ptx::cp_async_commit();
  };

  // The prologue fills the pipeline.
  uint32_t vector = warp_k * kKTileVectors;
  wait();
  unrolled<kStages - 1>([&](int i) { load_stage(vector + i * iteration_vectors, i * schedule.stage_bytes); });
  const uint32_t n = first_n + threadIdx.x % kTile.n;
  const auto column = n < schedule.n ? epilogue.load(n, rows.expert) : typename Epilogue<T>::Column{};

  // The mainloop.
  float accumulators[kMFragments][kNFragments][4] = {};
  uint32_t stage = 0, free_stage = (kStages - 1) * schedule.stage_bytes;
#pragma unroll 1
  for (uint32_t iteration = 0; iteration < schedule.iterations; ++iteration, vector += iteration_vectors) {
    ptx::cp_async_wait<kStages - 2>();
    __syncthreads();
    typename Weights::CodeVector codes[weight_loader.kRows];
    unrolled<weight_loader.kRows>(
        [&](int i) { codes[i] = weight_loader.read(staged_weights + stage, vector, i); });
    load_stage(vector + (kStages - 1) * iteration_vectors, free_stage);

    unrolled<Weights::kFragments>([&](int k_fragment) {
      Words<4> a[weight_loader.kRows];
      unrolled<weight_loader.kRows>([&](int i) { a[i] = weights.decode(codes[i], k_fragment); });
      unrolled<kMFragments>([&](int m_fragment) {
        const Words<4> b = x_loader.read(staged_x + stage, m_fragment, k_fragment);
        unrolled<2 * kNFragments>([&](int j) {
          const int half = j / kNFragments * 2, i = j % kNFragments;
          ptx::mma_m16n8k16<T>(accumulators[m_fragment][i], a[2 * i].at + half, a[2 * i + 1].at + half,
                               b.at + half);
        });
      });
    });
    free_stage = stage;
    stage = stage == (kStages - 1) * schedule.stage_bytes ? 0 : stage + schedule.stage_bytes;
  }
  ptx::cp_async_wait<0>();
  reduce_and_store(accumulators, shared, schedule, epilogue, column, rows, n);
}

template <Tile Id, class Weights, class Rows, class Wait>
__device__ __forceinline__ void run_cta(char* shared, const Schedule& schedule, const Rows& rows,
                                        uint32_t n_tile, const Weights& weights,
                                        const Epilogue<typename Weights::Value>& epilogue, Wait wait) {
  if constexpr (Weights::kIsInt4) {
    if (weights.is_plain())
      return multiply_tile<Id>(shared, schedule, rows, n_tile, weights.as_plain(), epilogue, wait);
  }
  multiply_tile<Id>(shared, schedule, rows, n_tile, weights, epilogue, wait);
}

}  // namespace quantops::cuda::gemm::sm80
