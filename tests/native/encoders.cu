// Checks the element formats against CUDA's own conversions.
//   encoders cpu    the portable encoder on a sample of floats that includes every tie
//   encoders cuda   the portable and the packing encoder on all 2^32 floats
#include <cuda_fp4.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <cstdio>
#include <cstring>

#include "quantops/elements.h"

namespace {

template <class Format, __nv_fp8_interpretation_t kKind>
struct Fp8 {
  using Element = Format;
  static constexpr int kBits = 8;

  __host__ __device__ static bool matches(float value, uint32_t code) {
    if (value != value) return code == 0x7F || code == 0xFF;
    return code == __nv_cvt_float_to_fp8(value, __NV_SATFINITE, kKind);
  }
  __host__ __device__ static float decode(uint32_t code) {
    return __half2float(__half(__nv_cvt_fp8_to_halfraw(code, kKind)));
  }
};

struct Fp4 {
  using Element = quantops::E2M1;
  static constexpr int kBits = 4;

  // E2M1 has no NaN, so any code will do for one.
  __host__ __device__ static bool matches(float value, uint32_t code) {
    return value != value || code == __nv_cvt_float_to_fp4(value, __NV_E2M1, cudaRoundNearest);
  }
  __host__ __device__ static float decode(uint32_t code) {
    return __half2float(__half(__nv_cvt_fp4_to_halfraw(code, __NV_E2M1)));
  }
};

struct Tally {
  unsigned long long checked, wrong, example;
};

template <class To, class From>
__host__ __device__ To reinterpret(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

template <class Reference>
__host__ __device__ bool decodes_right(uint32_t code) {
  const float ours = Reference::Element::decode(code), theirs = Reference::decode(code);
  return theirs != theirs ? ours != ours : reinterpret<uint32_t>(ours) == reinterpret<uint32_t>(theirs);
}

__host__ __device__ void record(Tally& tally, bool right, uint32_t bits) {
  if (!right && tally.wrong++ == 0) tally.example = bits;
}

template <class Reference>
__global__ void check_every_float(Tally* total) {
  constexpr int kBits = Reference::kBits, kCount = 32 / kBits;
  const uint64_t thread = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  Tally tally{};
  if (thread < (1u << kBits)) record(tally, decodes_right<Reference>(thread), thread);
  for (uint64_t word = thread; word < (uint64_t{1} << 32) / kCount; word += gridDim.x * blockDim.x) {
    float values[kCount];
    // An odd multiplier permutes the bit patterns, so that unlike values share a word.
    for (int i = 0; i < kCount; ++i)
      values[i] = reinterpret<float>(uint32_t(word * kCount + i) * 0x9E3779B1u);
    const uint32_t packed = Reference::Element::pack(values);
    for (int i = 0; i < kCount; ++i, ++tally.checked) {
      const bool right = Reference::matches(values[i], Reference::Element::encode(values[i])) &&
                         Reference::matches(values[i], packed >> (i * kBits) & ((1u << kBits) - 1));
      record(tally, right, reinterpret<uint32_t>(values[i]));
    }
  }
  atomicAdd(&total->checked, tally.checked);
  atomicAdd(&total->wrong, tally.wrong);
  atomicMax(&total->example, tally.example);
}

template <class Reference>
Tally check_on_gpu() {
  Tally tally{}, *total = nullptr;
  cudaMalloc(&total, sizeof(Tally));
  cudaMemset(total, 0, sizeof(Tally));
  check_every_float<Reference><<<4096, 256>>>(total);
  cudaMemcpy(&tally, total, sizeof(Tally), cudaMemcpyDeviceToHost);
  if (const cudaError_t error = cudaGetLastError()) std::printf("%s\n", cudaGetErrorString(error));
  cudaFree(total);
  return tally;
}

template <class Reference>
Tally check_on_cpu() {
  Tally tally{};
  for (uint32_t code = 0; code < 1u << Reference::kBits; ++code) {
    record(tally, decodes_right<Reference>(code), code);
  }
  // Every tie has twelve zero bits at its end.
  for (uint32_t high = 0; high < 1u << 20; ++high) {
    for (const uint32_t low : {0u, 1u, 0xFFFu, high * 0x9E3779B1u >> 20}) {
      const float value = reinterpret<float>(high << 12 | low);
      record(tally, Reference::matches(value, Reference::Element::encode(value)), high << 12 | low);
      ++tally.checked;
    }
  }
  return tally;
}

template <class Reference>
void report(const char* name, bool on_gpu) {
  const Tally tally = on_gpu ? check_on_gpu<Reference>() : check_on_cpu<Reference>();
  std::printf("%s: %llu checked, %llu wrong", name, tally.checked, tally.wrong);
  std::printf(tally.wrong ? ", such as 0x%08llx\n" : "\n", tally.example);
}

}  // namespace

int main(int argc, char** argv) {
  const bool on_gpu = argc > 1 && std::strcmp(argv[1], "cuda") == 0;
  report<Fp8<quantops::E4M3, __NV_E4M3>>("E4M3", on_gpu);
  report<Fp8<quantops::E5M2, __NV_E5M2>>("E5M2", on_gpu);
  report<Fp4>("E2M1", on_gpu);
}
