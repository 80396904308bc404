// Numbers the work on the rows that an expert buffer's counts leave in use, so that blocks can share it out.
#pragma once

#include "cuda/primitives/chunk.cuh"
#include "cuda/rowwise/plan/grids.h"

namespace quantops::cuda {

// Work comes in turns of `Width` slots, which never cross from one expert to the next. If skipped rows are to
// be filled, they are work too. Experts are searched 32 at a time, in a bank and then within it.
template <int Width>
class LiveRows {
 public:
  struct Turn {
    uint32_t first_row, count;  // of its expert
    uint32_t first_slot;        // within the expert
  };

  // A one-dimensional block of whole warps makes it together, after the wait.
  __device__ __forceinline__ LiveRows(const RowMask& mask, uint32_t experts, uint32_t slots_per_row)
      : mask_(mask), lane_(threadIdx.x % kWarpSize) {
    constexpr int kLoads = 2;
    __shared__ uint32_t of_banks[kWarpSize];
    for (uint32_t first = threadIdx.x; first - lane_ < experts; first += kLoads * blockDim.x) {
      uint32_t rows[kLoads];
      unrolled<kLoads>([&](int j) {
        const uint32_t expert = first + j * blockDim.x;
        rows[j] = expert >= experts ? 0 : mask.fills ? batch_rows() : count_of(expert);
      });
      unrolled<kLoads>([&](int j) {
        const uint32_t expert = first + j * blockDim.x;
        if (expert - lane_ >= experts) return;
        const uint32_t end = ends()[expert] = running_sum((rows[j] * slots_per_row + Width - 1) / Width);
        if (lane_ == kWarpSize - 1) of_banks[expert / kWarpSize] = end;
      });
    }
    __syncthreads();
    bank_end_ = running_sum(lane_ * kWarpSize < experts ? of_banks[lane_] : 0);
    turns = __shfl_sync(kFullWarp, bank_end_, kWarpSize - 1);
  }

  // A whole warp calls it, with one `turn`.
  __device__ __forceinline__ Turn find(uint32_t turn) const {
    const uint32_t first_expert = kWarpSize * enter(bank_end_, turn);
    const uint32_t expert = first_expert + enter(ends()[first_expert + lane_], turn);
    return {expert * batch_rows(), count_of(expert), turn * Width};
  }

  __device__ __forceinline__ uint32_t batch_rows() const { return static_cast<uint32_t>(mask_.batch_rows); }

  uint32_t turns;

 private:
  // Where each expert's turns end, counted from the start of its bank.
  static __device__ __forceinline__ uint32_t* ends() {
    __shared__ uint32_t of_experts[LiveGrid::kMostExperts];
    return of_experts;
  }

  __device__ __forceinline__ uint32_t count_of(uint32_t expert) const {
    return static_cast<uint32_t>(clamp<int64_t>(mask_.row_counts[expert], 0, batch_rows()));
  }

  __device__ __forceinline__ uint32_t running_sum(uint32_t value) const {
#pragma unroll
    for (uint32_t distance = 1; distance < kWarpSize; distance *= 2) {
      const uint32_t before = __shfl_up_sync(kFullWarp, value, distance);
      if (lane_ >= distance) value += before;
    }
    return value;
  }

  // Each lane has the end of a range. Returns the range that holds `turn`, and counts `turn` from its start.
  static __device__ __forceinline__ uint32_t enter(uint32_t end, uint32_t& turn) {
    const int passed = __popc(__ballot_sync(kFullWarp, end <= turn));
    const uint32_t start = __shfl_sync(kFullWarp, end, passed - 1);
    if (passed > 0) turn -= start;
    return passed;
  }

  const RowMask& mask_;
  uint32_t lane_, bank_end_;
};

}  // namespace quantops::cuda
