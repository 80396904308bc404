// Plans for the routing kernels. Making one touches neither a GPU nor the operands' memory.
#pragma once

#include <string>
#include <vector>

#include "cuda/runtime/launch_shape.h"
#include "quantops/routing.h"

namespace quantops::cuda::routing {

inline constexpr int kThreads = 128;
inline constexpr int kChunkBytes = 16;

// How many experts a lane holds in registers. With `kAny` it reads them again for every choice.
enum class PerLane : int { kAny = 0, k4 = 4, k8 = 8, k16 = 16, k32 = 32 };

struct TopKPlan {
  PerLane per_lane;
  LaunchShape shape;
};

struct CombinationPlan {
  bool is_aligned;  // every chunk is whole and aligned, and all rows have one stride
  int64_t chunks_per_token;
  LaunchShape shape;
};

TopKPlan make_plan(const TopK& top);
CombinationPlan make_plan(const Combination& sum);

std::string describe(const TopK& top, const TopKPlan& plan);
std::string describe(const Combination& sum, const CombinationPlan& plan);
std::vector<std::string> kernel_names();

}  // namespace quantops::cuda::routing
