#include <atomic>

#include "quantops/gpu_facts.h"

namespace quantops {
namespace {

std::atomic<int> most_multiprocessors, most_shared_bytes, newest_code_path;

int limited(int value, const std::atomic<int>& limit) {
  const int most = limit.load(std::memory_order_relaxed);
  return most != 0 && most < value ? most : value;
}

}  // namespace

void limit_gpus(GpuFacts most) {
  most_multiprocessors = most.multiprocessors;
  most_shared_bytes = most.shared_bytes;
  newest_code_path = most.code_path;
}

GpuFacts limited(GpuFacts gpu) {
  return {limited(gpu.multiprocessors, most_multiprocessors), limited(gpu.shared_bytes, most_shared_bytes),
          limited(gpu.code_path, newest_code_path)};
}

}  // namespace quantops
