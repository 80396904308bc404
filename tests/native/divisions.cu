// Checks the GPU's fast divisions against true division, for every significand. Exponents only shift the
// results.
#include <cstdio>

#include "cuda/primitives/division.cuh"

namespace {

using namespace quantops;
using namespace quantops::cuda;

constexpr uint32_t kSignificands = 1 << 23, kOne = 0x3F800000;

struct Tally {
  unsigned long long checked, exact_wrong, short_wrong;
};

// Two floats that have the same numbers of ten significant bits at or above them, and at or below them, round
// to the same code in every format.
__device__ bool round_alike(float a, float b) {
  return to_bits(a) >> 14 == to_bits(b) >> 14 && (to_bits(a) - 1) >> 14 == (to_bits(b) - 1) >> 14;
}

__global__ void check_every_significand(Tally* total) {
  const float any = from_bits(kOne + blockIdx.x * blockDim.x + threadIdx.x);
  const ShortDivisor by_any = ShortDivisor::of(any);
  Tally tally = {};
  for (uint32_t bits = 0; bits < 1024; ++bits, ++tally.checked) {
    const float half = from_bits(kOne + (bits << 13));
    tally.exact_wrong += Divisor::divide(half, any) != half / any || Divisor::divide(any, half) != any / half;
    tally.short_wrong += !round_alike(by_any.quotient(half), half / any);
  }
  for (const uint32_t zero : {0u, 0x80000000u}) {
    tally.exact_wrong += to_bits(Divisor::divide(from_bits(zero), any)) != zero;
    tally.short_wrong += to_bits(by_any.quotient(from_bits(zero))) != zero;
  }
  atomicAdd(&total->checked, tally.checked);
  atomicAdd(&total->exact_wrong, tally.exact_wrong);
  atomicAdd(&total->short_wrong, tally.short_wrong);
}

}  // namespace

int main() {
  Tally tally = {}, *total = nullptr;
  cudaMalloc(&total, sizeof(Tally));
  cudaMemset(total, 0, sizeof(Tally));
  check_every_significand<<<kSignificands / 256, 256>>>(total);
  cudaMemcpy(&tally, total, sizeof(Tally), cudaMemcpyDeviceToHost);
  if (const cudaError_t error = cudaGetLastError()) std::printf("%s\n", cudaGetErrorString(error));
  std::printf("%llu checked, %llu wrong in Divisor, %llu in ShortDivisor\n", tally.checked, tally.exact_wrong,
              tally.short_wrong);
}
