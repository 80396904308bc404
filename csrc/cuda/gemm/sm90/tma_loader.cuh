// One thread of the producer warpgroup brings x and the codes by TMA.
#pragma once

#include "cuda/gemm/sm90/launchers.h"
#include "cuda/gemm/sm90/pipeline.cuh"
#include "cuda/gemm/sm90/scheduler.h"
#include "cuda/ptx/tma.cuh"

namespace quantops::cuda::gemm::sm90 {

// L2 is coherent, so this is safe while the kernel before may still be writing.
template <StageLayout Layout>
__device__ __forceinline__ void prefetch_first_codes(const Schedule& schedule, const TensorMaps& maps) {
  constexpr uint32_t kKTiles = 4;
  const Work work = TileScheduler(schedule, blockIdx.x).take();
  ptx::prefetch_tensormap(maps.x);
#pragma unroll 1
  for (uint32_t k_tile = work.first_k_tile; k_tile < min(work.first_k_tile + kKTiles, work.end_k_tile);
       ++k_tile)
    ptx::cp_async_bulk_prefetch_tensor(maps.codes, k_tile * Layout.kCodeRowBytes, work.n_tile * kTileN,
                                       work.expert);
}

template <StageLayout Layout>
__device__ __forceinline__ void load_operands(const Schedule& schedule, const TensorMaps& maps,
                                              Pipeline<Layout.bytes()> pipeline) {
  const uint32_t stage_bytes = schedule.box_m * Layout.tile_k() * 2 + kTileN * Layout.kCodeRowBytes;
  for (TileScheduler scheduler(schedule, blockIdx.x); scheduler.has_work();) {
    const Work work = scheduler.take();
#pragma unroll 1
    for (uint32_t k_tile = work.first_k_tile; k_tile < work.end_k_tile; ++k_tile, pipeline.advance()) {
      pipeline.wait_until_empty();
      const uint32_t stage = pipeline.stage_address(), full = pipeline.full();
      ptx::mbarrier_arrive_expect_tx(full, stage_bytes);
      ptx::cp_async_bulk_tensor(stage + Layout.codes(), maps.codes, k_tile * Layout.kCodeRowBytes,
                                work.n_tile * kTileN, work.expert, full);
#pragma unroll
      for (int box = 0; box < Layout.tile_k() / Layout.kBoxK; ++box)
        ptx::cp_async_bulk_tensor(stage + box * Layout.box_bytes(), maps.x,
                                  k_tile * Layout.tile_k() + box * Layout.kBoxK, work.first_m, 0, full);
    }
  }
}

}  // namespace quantops::cuda::gemm::sm90
