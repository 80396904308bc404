// Which outputs a consumer thread accumulates, and how they reach memory.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/sm90/tiles.h"

namespace quantops::cuda::gemm::sm90 {

// Any row of weights can be any row of A, since that comes from registers. A thread takes two adjacent ones,
// so that it stores its outputs in pairs. Half the lanes take them in the other order, which keeps their
// reads of shared memory out of each other's banks.
struct RowPair {
  uint32_t first;  // within the tile
  uint32_t is_swapped;

  __device__ __forceinline__ explicit RowPair(uint32_t thread)
      : first(thread / 4 * 2), is_swapped(thread / 16 % 2) {}
  __device__ __forceinline__ uint32_t row(int i) const { return first + (i ^ is_swapped); }
};

// A fragment is four accumulators: two adjacent rows of the output, in the two columns of a thread's RowPair.
// A partial sum holds the fragments as the threads do.
template <class Float4>
__device__ __forceinline__ Float4* partial_fragment(Float4* partials, int tile_m, uint32_t partial,
                                                    uint32_t fragment) {
  return partials + (size_t{partial} * (tile_m / 8) + fragment) * kConsumerThreads + threadIdx.x;
}

// Finishes one thread's fragments.
template <class T>
class FragmentWriter {
 public:
  __device__ __forceinline__ FragmentWriter(const Epilogue<T>& epilogue, uint32_t first_n, uint32_t end_n)
      : n_(first_n + RowPair(threadIdx.x).first) {
    unrolled<2>(
        [&](int i) { columns_[i] = epilogue.load(min(first_n + RowPair(threadIdx.x).row(i), end_n - 1)); });
  }

  // The fragments lie eight rows apart, from row `first_m` on.
  template <int Count>
  __device__ __forceinline__ void store(const Epilogue<T>& epilogue, const float (&accumulators)[Count],
                                        uint32_t first_m, uint32_t end_m, uint32_t end_n) const {
    if (n_ >= end_n) return;
    const auto upper = epilogue.function_of(columns_[0]), lower = epilogue.function_of(columns_[1]);
    const uint32_t order = RowPair(threadIdx.x).is_swapped ? 0x1032 : 0x3210,
                   m = first_m + threadIdx.x % 4 * 2;
    const int rows_left = static_cast<int>(end_m - m);
    uint32_t pairs[Count / 2];
    unrolled<Count / 2>([&](int i) {
      const float results[] = {upper(accumulators[i / 2 * 4 + i % 2]),
                               lower(accumulators[i / 2 * 4 + i % 2 + 2])};
      pairs[i] = __byte_perm(T::pack(results), 0, order);
    });
    const auto store_each = [&](auto store_pair) {
      char* address = epilogue.output_at(m, n_);
      const int64_t strides[] = {epilogue.output_stride(), 7 * epilogue.output_stride()};
#pragma unroll
      for (int i = 0; i < Count / 2; address += strides[i++ % 2]) {
        if (i / 2 * 8 + i % 2 < rows_left) store_pair(address, pairs[i]);
      }
    };
    const bool has_both = n_ + 1 < end_n;
    if (has_both && epilogue.has_aligned_pairs())
      return store_each([](char* address, uint32_t pair) { global_at<uint32_t>(address) = pair; });
    store_each([&](char* address, uint32_t pair) {
      global_at<uint16_t>(address) = pair;
      if (has_both) global_at<uint16_t>(address + 2) = pair >> 16;
    });
  }

 private:
  uint32_t n_;
  typename Epilogue<T>::Column columns_[2];
};

}  // namespace quantops::cuda::gemm::sm90
