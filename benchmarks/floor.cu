// The floor: a kernel that reads a number of bytes, writes a number of bytes and computes nothing.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <iterator>

namespace {

constexpr int64_t kVectorsPerLine = 128 / sizeof(uint4);

// A buffer dealt to the blocks in equal runs of whole cache lines.
struct Share {
  uint4* data;
  int vectors;
  int per_block;

  __device__ int first() const { return blockIdx.x * per_block + threadIdx.x; }
  __device__ int end() const { return min(vectors, static_cast<int>(blockIdx.x + 1) * per_block); }
};

template <int kThreads, int kUnroll>
__global__ void move_bytes(Share source, Share target) {
  const uint4* const from = source.data + source.first();
  uint4* const to = target.data + target.first();
  const int loads = source.end() - source.first();
  const int stores = target.end() - target.first();
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  uint4 loaded[kUnroll] = {};
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    if (i * kThreads < loads) loaded[i] = from[i * kThreads];
  }
  // Starts from the thread's position, so that threads with no load do not store plain zeros.
  const unsigned seed = target.first() * 0x9E3779B9u;
  uint4 mixed = {seed, seed * 3, seed * 5, seed * 7};
  for (const uint4& v : loaded) mixed = {mixed.x ^ v.x, mixed.y ^ v.y, mixed.z ^ v.z, mixed.w ^ v.w};
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    if (i * kThreads < stores) to[i * kThreads] = mixed;
  }
  // Practically never true, but it stops the compiler from dropping the loads of threads with no store.
  if ((mixed.x ^ mixed.y) == 0x2545F491u && (mixed.z ^ mixed.w) == 0x4F6CDD1Du) target.data[0] = mixed;
}

int64_t ceil_div(int64_t n, int64_t d) { return (n + d - 1) / d; }

Share deal(void* data, int vectors, int64_t blocks) {
  const int64_t per_block = ceil_div(vectors, blocks * kVectorsPerLine) * kVectorsPerLine;
  return {static_cast<uint4*>(data), vectors, static_cast<int>(per_block)};
}

struct Variant {
  void (*kernel)(Share, Share);
  int threads;
  int unroll;
};

template <int kThreads, int kUnroll>
constexpr Variant kVariant = {move_bytes<kThreads, kUnroll>, kThreads, kUnroll};

constexpr Variant kVariants[] = {kVariant<128, 2>, kVariant<256, 1>, kVariant<256, 2>, kVariant<256, 4>};

}  // namespace

extern "C" int floor_variants() { return std::size(kVariants); }

// Sizes count 16-byte vectors: at least one, and at most 2^30. Returns null, or the text of a CUDA error.
extern "C" const char* launch_floor(void* source, int source_vectors, void* target, int target_vectors,
                                    int variant, bool dependent_launch, cudaStream_t stream) {
  const auto [kernel, threads, unroll] = kVariants[variant];
  const int64_t blocks = ceil_div(std::max(source_vectors, target_vectors), threads * unroll);
  cudaLaunchAttribute attribute = {};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(threads);
  config.stream = stream;
  config.attrs = &attribute;
  config.numAttrs = dependent_launch ? 1 : 0;
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, deal(source, source_vectors, blocks),
                                                deal(target, target_vectors, blocks));
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
