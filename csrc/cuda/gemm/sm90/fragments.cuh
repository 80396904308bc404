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
  __device__ __forceinline__ FragmentWriter(const Epilogue<T>& epilogue, uint32_t expert, uint32_t first_n,
                                            uint32_t end_n)
      : n_(first_n + RowPair(threadIdx.x).first) {
    unrolled<2>([&](int i) {
      columns_[i] = epilogue.load(min(first_n + RowPair(threadIdx.x).row(i), end_n - 1), expert);
    });
  }

  // The fragments lie eight rows apart, from row `first_m` on. With `slots`, row m goes to row `slots[m]` of
  // the output.
  template <int Count>
  __device__ __forceinline__ void store(const Epilogue<T>& epilogue, const float (&accumulators)[Count],
                                        uint32_t first_m, uint32_t end_m, uint32_t end_n,
                                        const uint32_t* slots = nullptr) const {
    if (n_ >= end_n) return;
    const auto upper = epilogue.output_op(columns_[0]), lower = epilogue.output_op(columns_[1]);
    const uint32_t order = RowPair(threadIdx.x).is_swapped ? 0x1032 : 0x3210,
                   m = first_m + threadIdx.x % 4 * 2;
    const int rows_left = static_cast<int>(end_m - m);
    uint32_t pairs[Count / 2];
    unrolled<Count / 2>([&](int i) {
      const float results[] = {upper(accumulators[i / 2 * 4 + i % 2]),
                               lower(accumulators[i / 2 * 4 + i % 2 + 2])};
      pairs[i] = __byte_perm(T::pack(results), 0, order);
    });
    const auto offset_of = [](int i) { return i / 2 * 8 + i % 2; };
    const bool has_both = n_ + 1 < end_n, has_words = has_both && epilogue.has_aligned_pairs();
    if (has_words && slots == nullptr) {
      char* address = epilogue.output_at(m, n_);
      unrolled<Count / 2>([&](int i) {
        if (offset_of(i) < rows_left) global_at<uint32_t>(address) = pairs[i];
        address += (offset_of(i + 1) - offset_of(i)) * epilogue.output_stride();
      });
      return;
    }
    uint32_t rows[Count / 2];
    unrolled<Count / 2>([&](int i) {
      rows[i] = slots != nullptr && offset_of(i) < rows_left ? slots[m + offset_of(i)] : m + offset_of(i);
    });
    unrolled<Count / 2>([&](int i) {
      char* address = epilogue.output_at(rows[i], n_);
      const bool is_live = offset_of(i) < rows_left;
      if (is_live && has_words) global_at<uint32_t>(address) = pairs[i];
      if (is_live && !has_words) global_at<uint16_t>(address) = pairs[i];
      if (is_live && !has_words && has_both) global_at<uint16_t>(address + 2) = pairs[i] >> 16;
    });
  }

 private:
  uint32_t n_;
  typename Epilogue<T>::Column columns_[2];
};

}  // namespace quantops::cuda::gemm::sm90
