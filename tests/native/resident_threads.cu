// ptxas warns of a kernel that asks for more resident threads than its architecture has.
#include "cuda/primitives/threads.cuh"

constexpr int kThreads = 128, kBlocks = quantops::cuda::blocks_with_registers(kThreads, 16);

extern "C" __global__ void __launch_bounds__(kThreads, kBlocks) at_the_limit(int* flag) { *flag = 1; }
extern "C" __global__ void __launch_bounds__(kThreads, kBlocks + 1) past_the_limit(int* flag) { *flag = 1; }
