// Both operands' way through shared memory. In each K tile, lane 4g + t of a warp takes vector t of the
// weights' rows g, g + 8 and so on.
#pragma once

#include "cuda/gemm/sm80/plan.h"
#include "cuda/primitives/chunk.cuh"
#include "cuda/ptx/cp_async.cuh"

namespace quantops::cuda::gemm::sm80 {

// A warp's weights in a stage: each lane's own vectors, then the two words that hold a K tile's scales for
// each row, and then the same for zero points. Rows past the end repeat the last, and are not stored. Vectors
// past the end are zeros.
template <int NFragments, class Weights>
class WeightLoader {
 public:
  static constexpr int kRows = 2 * NFragments, kCodeBytes = 16 * NFragments * kKTileCodeBytes;
  static constexpr int kZeroPoints = kCodeBytes + 16 * NFragments * kKTileScaleBytes;
  static constexpr int kBytes = kCodeBytes + 16 * NFragments * Weights::kScaleAndZeroPointBytes;

  __device__ __forceinline__ WeightLoader(const Schedule& schedule, const Weights& weights, uint32_t first_n)
      : schedule_(schedule), weights_(weights), lane_(threadIdx.x % kWarpSize), first_n_(first_n) {
    unrolled<kRows>([&](int i) {
      codes_[i] = kept_in_registers(weights.codes_of(row(8 * i + lane_ / 4)) + 16 * (lane_ % 4));
      word_offsets_[i] = word_offset_of(weights.scales_of(row(8 * i + lane_ / 4)));
    });
    unrolled<NFragments>(
        [&](int i) { scales_[i] = kept_in_registers(weights.scales_of(row(16 * i + lane_ / 2))); });
  }

  // `vector` is the K tile's first.
  __device__ __forceinline__ void load_async(char* staged, uint32_t vector) const {
    unrolled<kRows>([&](int i) {
      ptx::cp_async<16>(staged + 16 * (i * kWarpSize + lane_), codes_[i] + size_t{vector} * 16,
                        vector + lane_ % 4 >= schedule_.k_vectors);
    });
    const int first = weights_.scale_offset(vector);
    unrolled<NFragments>([&](int i) {
      const int word = first - misalignment(word_offset_of(scales_[i]), first) + 4 * (lane_ % 2);
      ptx::cp_async<4>(staged + kCodeBytes + 4 * (i * kWarpSize + lane_), scales_[i] + word,
                       word >= weights_.scale_bytes());
    });
    if (!weights_.has_zero_points()) return;
    unrolled<NFragments>([&](int i) {
      const char* zero_points = weights_.zero_points_of(row(16 * i + lane_ / 2));
      const int group = weights_.group_of(vector),
                word = group - misalignment(word_offset_of(zero_points), group) + 4 * (lane_ % 2);
      ptx::cp_async<4>(staged + kZeroPoints + 4 * (i * kWarpSize + lane_), zero_points + word,
                       word >= weights_.groups());
    });
  }

  // For row 8i + g.
  __device__ __forceinline__ typename Weights::CodeVector read(const char* staged, uint32_t vector,
                                                               int i) const {
    const int first = weights_.scale_offset(vector);
    const int in_words =
        misalignment(word_offsets_[i], first) + weights_.scale_offset(vector + lane_ % 4) - first;
    const int row_offset = (8 * i + lane_ / 4) * kKTileScaleBytes;
    uint32_t zero_point = UInt4::kZeroPoint;
    if (weights_.has_zero_points()) {
      const int group = weights_.group_of(vector),
                word_offset = word_offset_of(weights_.zero_points_of(row(8 * i + lane_ / 4)));
      zero_point = shared_at<uint8_t>(staged + kZeroPoints + row_offset + misalignment(word_offset, group) +
                                      weights_.group_of(vector + lane_ % 4) - group);
    }
    const uint32_t scales = weights_.read_scales(staged + kCodeBytes + row_offset + in_words, zero_point);
    // A word that straddles two rows could bring the next one's NaN.
    return {shared_at<Vector<4>>(staged + 16 * (i * kWarpSize + lane_)),
            Weights::kHasWholeWords || vector + lane_ % 4 < schedule_.k_vectors ? scales : 0};
  }

 private:
  __device__ __forceinline__ uint32_t row(uint32_t offset) const {
    return min(first_n_ + offset, schedule_.n - 1);
  }

  static __device__ __forceinline__ int word_offset_of(const char* scales) {
    return reinterpret_cast<uintptr_t>(scales) & 3;
  }

  static __device__ __forceinline__ int misalignment(int word_offset, int offset) {
    return Weights::kHasWholeWords ? 0 : Weights::kKTilesAreAlike ? word_offset : (word_offset + offset) & 3;
  }

  const Schedule& schedule_;
  const Weights& weights_;
  uint32_t lane_, first_n_;
  const char *codes_[kRows], *scales_[NFragments];
  int word_offsets_[kRows];
};

// A K tile of each row of x in the M tile, which the warps along y copy together, `Copies` at a time. With
// `HasFewRows`, branching around the copies of absent rows is cheaper than predicating them.
template <class Element, int Copies, bool HasFewRows, class Rows>
class XLoader {
 public:
  static constexpr uint32_t kVectorFragments = 16 / Element::kBits,
                            kFragments = kKTileVectors * kVectorFragments;
  static constexpr uint32_t kRowBytes = 16 * kFragments;

  __device__ __forceinline__ XLoader(const Schedule& schedule, const Rows& rows) : schedule_(schedule) {
    const uint32_t lane = threadIdx.x % kWarpSize, fragment = lane % kFragments;
    const uint32_t row = threadIdx.y * kWarpRows + lane / kFragments;
    left_ = rows.count - row;
    source_ = rows.cursor(row, 16 * fragment);
    vector_ = fragment / kVectorFragments;
    target_ = offset_of(row, fragment);
    read_ = offset_of(min(lane / 4, schedule.tile_m - 1), lane % 4 * kVectorFragments);
  }

  __device__ __forceinline__ void load_async(char* staged, uint32_t vector) const {
    const auto start_from = [&](int first) {
      typename Rows::Cursor source = source_;
      source.advance(first, size_t{vector} * (16 * kVectorFragments));
      const auto copy = [&](int i) {
        ptx::cp_async<16>(staged + target_ + (first + i * kRowsAtOnce) * kRowBytes, source.address(),
                          vector + vector_ >= schedule_.k_vectors,
                          first + i * static_cast<int>(kRowsAtOnce) < left_);
        source.advance(kRowsAtOnce);
      };
      copy(0);
      if (HasFewRows && left_ <= static_cast<int>(kRowsAtOnce)) return;
      unrolled<kCopies - 1>([&](int i) { copy(i + 1); });
    };
    if (HasFewRows && left_ <= 0) return;
    start_from(0);
    const uint32_t cta_rows = blockDim.y * kWarpRows;
#pragma unroll 1
    for (uint32_t first = cta_rows; __builtin_expect(first < schedule_.tile_m, 0); first += cta_rows)
      start_from(first);
  }

  // Of row 8 * tile + g. What is read for a row past the end reaches only that row's accumulators.
  __device__ __forceinline__ Words<4> read(const char* staged, int tile, int fragment) const {
    return shared_at<Vector<4>>(staged + (read_ ^ 16 * fragment) + 8 * tile * kRowBytes);
  }

 private:
  static constexpr uint32_t kRowsAtOnce = kWarpSize / kFragments, kCopies = ceil_div(2 * Copies, kRowsAtOnce);
  static constexpr uint32_t kWarpRows = kCopies * kRowsAtOnce;

  // The fragments of a vector are shuffled, so that eight lanes' reads meet no bank twice.
  static __device__ __forceinline__ uint32_t offset_of(uint32_t row, uint32_t fragment) {
    return row * kRowBytes + 16 * (fragment ^ (row % 2 * (kVectorFragments / 2) + fragment / 8));
  }

  const Schedule& schedule_;
  typename Rows::Cursor source_;
  int left_;
  uint32_t vector_, target_, read_;
};

}  // namespace quantops::cuda::gemm::sm80
