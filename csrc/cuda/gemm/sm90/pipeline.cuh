// The ring of stages between the producer warps and the consumers. Each stage has a full and an empty
// barrier.
#pragma once

#include "cuda/gemm/sm90/tiles.h"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/runtime/launch_shape.h"

namespace quantops::cuda::gemm::sm90 {

// One thread's place in the ring.
template <int StageBytes>
class Pipeline {
 public:
  __device__ __forceinline__ Pipeline(char* shared, uint32_t stages)
      : shared_(shared), barriers_(address_of(shared) + stages * StageBytes), stages_(stages) {}

  // Every consumer thread releases a stage itself, because racecheck cannot follow a warp's leader doing so.
  // One thread calls this. A stage is filled by the thread that issues TMA and by those that load scales.
  __device__ __forceinline__ void initialize() const {
#pragma unroll 1
    for (uint32_t stage = 0; stage < stages_; ++stage) {
      ptx::mbarrier_init(full_of(stage), 1 + kScaleThreads);
      ptx::mbarrier_init(empty_of(stage), kConsumerThreads);
    }
    ptx::fence_proxy_async();
  }

  __device__ __forceinline__ char* stage() const { return shared_ + stage_ * StageBytes; }
  __device__ __forceinline__ uint32_t stage_address() const { return address_of(stage()); }
  __device__ __forceinline__ uint32_t full() const { return full_of(stage_); }
  __device__ __forceinline__ uint32_t empty() const { return empty_of(stage_); }

  __device__ __forceinline__ void wait_until_full() const { ptx::mbarrier_wait(full(), phase_); }
  __device__ __forceinline__ void wait_until_empty() const { ptx::mbarrier_wait(empty(), phase_ ^ 1); }

  __device__ __forceinline__ void advance() {
    if (++stage_ == stages_) stage_ = 0, phase_ ^= 1;
  }

 private:
  static __device__ __forceinline__ uint32_t address_of(const char* shared) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  }
  __device__ __forceinline__ uint32_t full_of(uint32_t stage) const {
    return barriers_ + stage * StageLayout::kBarrierBytes;
  }
  __device__ __forceinline__ uint32_t empty_of(uint32_t stage) const { return full_of(stage) + 8; }

  char* shared_;
  uint32_t barriers_, stages_;
  uint32_t stage_ = 0, phase_ = 0;
};

}  // namespace quantops::cuda::gemm::sm90
