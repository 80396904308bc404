// Where the scale of each group is stored.
#pragma once

#include "quantops/formats.h"
#include "quantops/rows.h"

namespace quantops {

enum class Packing : uint8_t {
  kStrided,   // `row`, `column`, `column_tma` and any other strides
  kWords,     // four one-byte scales to a strided int32
  kSwizzled,  // 512-byte blocks of 128 rows by 4 groups
};

inline constexpr int kSwizzleRows = 128;
inline constexpr int kSwizzleBlockBytes = 512;

// Swizzled, `rows.stride` steps over 128 rows, and a gap counts the rows that pad a matrix.
// Unless strided, `group_stride` steps over four groups.
struct ScaleView {
  SideRows rows;
  int64_t group_stride = 0;
  int64_t groups = 0;
  DType dtype = DType::kF32;
  Packing packing = Packing::kStrided;

  QUANTOPS_INLINE bool is_present() const { return rows.data != nullptr; }

  // Whether a scale lies nearer to those of the next row than to most of its own.
  bool interleaves_rows() const { return packing == Packing::kSwizzled || rows.stride < group_stride; }

  QUANTOPS_INLINE char* strided_at(int64_t row, int64_t group) const {
    return rows.at(row) + group * group_stride;
  }

  QUANTOPS_INLINE char* at(int64_t row, int64_t group) const {
    if (packing == Packing::kStrided) return strided_at(row, group);
    const int in_word = static_cast<int>(group) & 3;
    if (packing == Packing::kWords) return rows.at(row) + (group >> 2) * group_stride + in_word;
    if (__builtin_expect(!rows.is_dense(), 0)) row += rows.batches[0].offset(row);
    const int low = static_cast<int>(row);
    const int in_block = (low & 31) * 16 + (low >> 5 & 3) * 4 + in_word;
    return rows.data + (row >> 7) * rows.stride + (group >> 2) * kSwizzleBlockBytes + in_block;
  }

  // The last group of a row also zeroes the spare bytes of its word.
  QUANTOPS_INLINE void store(char* address, bool is_last, uint32_t stored) const {
    if (dtype == DType::kF32 || dtype == DType::kInt32) {
      *reinterpret_cast<uint32_t*>(address) = stored;
    } else if (dtype == DType::kF16 || dtype == DType::kBF16) {
      *reinterpret_cast<uint16_t*>(address) = static_cast<uint16_t>(stored);
    } else {
      store_byte(address, is_last, stored);
    }
  }

  QUANTOPS_INLINE void store_byte(char* address, bool is_last, uint32_t stored) const {
    *address = static_cast<char>(stored);
    if (is_last && packing != Packing::kStrided) clear_spare_bytes(address);
  }

  QUANTOPS_INLINE void clear_spare_bytes(char* last) const {
    const int spare = static_cast<int>(-groups) & 3;
    if (spare > 0) last[1] = 0;
    if (spare > 1) last[2] = 0;
    if (spare > 2) last[3] = 0;
  }

  QUANTOPS_INLINE void store(int64_t row, int64_t group, uint32_t stored) const {
    store(at(row, group), group == groups - 1, stored);
  }

  QUANTOPS_INLINE void store_skipped(int64_t row, int64_t group, const RowMask& mask) const {
    if (mask.fills) store(row, group, mask.skipped_scale);
  }

  // What codes are multiplied by. Only NVFP4 has E4M3 scales.
  QUANTOPS_INLINE float load(const char* address, float global) const {
    if (dtype == DType::kF32) return *reinterpret_cast<const float*>(address);
    const uint32_t byte = static_cast<uint8_t>(*address);
    return dtype == DType::kE8M0 ? E8M0::decode(byte) : Nvfp4Rule::decode(byte, global);
  }

  // The same for INT4, whose scales alone can be 16 bits wide.
  QUANTOPS_INLINE float load_float(const char* address) const {
    if (dtype == DType::kF32) return *reinterpret_cast<const float*>(address);
    const uint32_t code = *reinterpret_cast<const uint16_t*>(address);
    return dtype == DType::kBF16 ? BF16::decode(code) : decode_one<F16>(code);
  }
};

// Bytes of a scale tensor that belong to no row and have to be zero, in pieces that one thread clears.
class ScalePadding {
 public:
  // The rows that fill up the last 128 of each swizzled matrix, as 16-byte pieces of four rows each. A row's
  // last group clears the bytes after it, so those are needed only if `leaves_rows_alone`.
  static ScalePadding of_swizzled(const ScaleView& scales, int64_t matrices, int64_t matrix_rows,
                                  bool leaves_rows_alone) {
    const int64_t bands = ceil_div(matrix_rows, kSwizzleRows);
    ScalePadding padding;
    padding.used_rows_ = static_cast<int>(matrix_rows % kSwizzleRows);
    padding.used_groups_ = static_cast<int>(scales.groups % 4);
    padding.band_bytes_ = scales.rows.stride;
    padding.by_band_bytes_ = Divider64(at_least<int64_t>(scales.rows.stride, 1));
    padding.first_ = scales.rows.data;
    padding.pitch_ = (bands - 1) * scales.rows.stride;
    padding.row_pieces_ = padding.used_rows_ == 0 ? 0 : matrices * scales.rows.stride / 16;
    const bool has_spare_bytes = leaves_rows_alone && padding.used_groups_ != 0;
    padding.pieces_ = padding.row_pieces_ + (has_spare_bytes ? matrices * bands * kPiecesPerBlock : 0);
    return padding;
  }

  // The gap after each column of a column-major layout, as single bytes.
  static ScalePadding of_columns(char* data, int64_t columns, int64_t used_bytes, int64_t pitch) {
    ScalePadding padding;
    padding.first_ = data + used_bytes;
    padding.pitch_ = pitch;
    padding.gap_bytes_ = static_cast<int>(pitch - used_bytes);
    padding.pieces_ = padding.gap_bytes_ == 0 ? 0 : columns * kPiecesPerGap;
    return padding;
  }

  QUANTOPS_INLINE int64_t pieces() const { return pieces_; }

  QUANTOPS_INLINE void clear(int64_t piece) const {
    if (gap_bytes_ != 0) {
      const int byte = static_cast<int>(piece) & (kPiecesPerGap - 1);
      if (byte < gap_bytes_) first_[static_cast<uint64_t>(piece) / kPiecesPerGap * pitch_ + byte] = 0;
      return;
    }
    if (piece >= row_pieces_) return clear_spare_bytes(piece - row_pieces_);
    char* start = first_ + (by_band_bytes_.divide(16 * piece) + 1) * pitch_ + 16 * piece;
    const bool is_aligned = reinterpret_cast<uintptr_t>(start) % 4 == 0;
    for (int word = 0; word < 4; ++word) {
      if ((static_cast<int>(piece) & 31) + 32 * word < used_rows_) continue;
      if (is_aligned) {
        reinterpret_cast<uint32_t*>(start)[word] = 0;
      } else {
        for (int byte = 0; byte < 4; ++byte) start[4 * word + byte] = 0;
      }
    }
  }

 private:
  static constexpr int kPiecesPerGap = 16;  // a gap is at most three floats
  static constexpr int kPiecesPerBlock = kSwizzleBlockBytes / 16;

  // They lie in the last block of each 128 rows.
  QUANTOPS_INLINE void clear_spare_bytes(uint64_t piece) const {
    char* block = first_ + (piece / kPiecesPerBlock + 1) * band_bytes_ - kSwizzleBlockBytes;
    for (int byte = 0; byte < 16; ++byte) {
      if (byte % 4 >= used_groups_) block[piece % kPiecesPerBlock * 16 + byte] = 0;
    }
  }

  char* first_ = nullptr;
  int64_t pieces_ = 0, row_pieces_ = 0, pitch_ = 0, band_bytes_ = 0;
  Divider64 by_band_bytes_;
  int used_rows_ = 0, used_groups_ = 0, gap_bytes_ = 0;
};

// Which values share a scale: tiles of `tile_rows` by `tile_cols`, which never cross a batch.
// A band is one row of tiles; bands are numbered through all batches.
struct Tiling {
  int64_t batch_rows = 1;
  int64_t tile_rows = 1;
  int64_t tile_cols = 1;

  // A tile that is wider than a row of `cols` is as wide as the row.
  QUANTOPS_INLINE int64_t group_size(int64_t cols) const {
    return clamp<int64_t>(tile_cols, 1, at_least<int64_t>(cols, 1));
  }
  QUANTOPS_INLINE int64_t bands_per_batch() const { return ceil_div(batch_rows, tile_rows); }
  QUANTOPS_INLINE int64_t bands(int64_t rows) const { return rows / batch_rows * bands_per_batch(); }
};

// Maps between rows and bands without dividing.
class Bands {
 public:
  explicit Bands(const Tiling& tiling)
      : batch_rows_(tiling.batch_rows),
        tile_rows_(tiling.tile_rows),
        per_batch_(tiling.bands_per_batch()),
        by_batch_rows_(batch_rows_),
        by_tile_rows_(tile_rows_),
        by_per_batch_(per_batch_) {}

  struct Extent {
    int64_t first_row;
    int64_t rows;
  };

  QUANTOPS_INLINE int64_t of_row(int64_t row) const {
    if (tile_rows_ == 1) return row;
    const int64_t batch = by_batch_rows_.divide(row);
    return batch * per_batch_ + by_tile_rows_.divide(row - batch * batch_rows_);
  }

  QUANTOPS_INLINE Extent rows_of(int64_t band) const {
    const int64_t batch = by_per_batch_.divide(band);
    const int64_t in_batch = (band - batch * per_batch_) * tile_rows_;
    return {batch * batch_rows_ + in_batch, at_most(tile_rows_, batch_rows_ - in_batch)};
  }

 private:
  int64_t batch_rows_, tile_rows_, per_batch_;
  Divider64 by_batch_rows_, by_tile_rows_, by_per_batch_;
};

}  // namespace quantops
