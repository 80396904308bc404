// The kernel shape that multiplies a few tokens by quantized weights, in about the time that it takes to read
// those.
//
// Weights are the 16-row side of the tensor cores' tiles, and tokens the 8-column side. In each step, lane
// 4g + t of a warp takes piece t of rows g, g + 8 and so on. The warps along x take the steps in turns, and
// add up their sums in a fixed order at the end. Those along y have rows of their own, and share the tokens.
//
// Everything comes through a ring of stages in shared memory. Loaded into registers, x would wait behind the
// weights for as long as those take to come from memory.
#pragma once

#include "cuda/producers/weights.cuh"

namespace quantops::cuda {

inline constexpr int kStepPieces = ProductGrid::kPiecesPerStep;

// A warp's weights in a stage: each lane's own pieces, and then the two words that hold a step's scales for
// each row. Rows past the end repeat the last, and are not stored. Pieces past the end are zeros.
template <int RowTiles, class Weights>
class StagedWeights {
 public:
  static constexpr int kRows = 2 * RowTiles, kCodeBytes = 16 * RowTiles * ProductGrid::kStepCodeBytes;
  static constexpr int kBytes = kCodeBytes + 16 * RowTiles * ProductGrid::kStepScaleBytes;

  __device__ __forceinline__ StagedWeights(const ProductGrid& grid, const Weights& weights,
                                           uint32_t first_row)
      : grid_(grid), weights_(weights), lane_(threadIdx.x % kWarpSize) {
    const auto row = [&](uint32_t offset) { return min(first_row + offset, grid.rows - 1); };
    unrolled<kRows>([&](int i) {
      codes_[i] = kept_in_registers(weights.codes_of(row(8 * i + lane_ / 4)) + 16 * (lane_ % 4));
      skews_[i] = skew_of(weights.scales_of(row(8 * i + lane_ / 4)));
    });
    unrolled<RowTiles>(
        [&](int i) { scales_[i] = kept_in_registers(weights.scales_of(row(16 * i + lane_ / 2))); });
  }

  // `piece` is the step's first.
  __device__ __forceinline__ void start_copies(char* staged, uint32_t piece) const {
    unrolled<kRows>([&](int i) {
      start_copy<16>(staged + 16 * (i * kWarpSize + lane_), codes_[i] + size_t{piece} * 16,
                     piece + lane_ % 4 >= grid_.pieces);
    });
    const int first = weights_.scale_offset(piece);
    unrolled<RowTiles>([&](int i) {
      const int word = first - misalignment(skew_of(scales_[i]), first) + 4 * (lane_ % 2);
      start_copy<4>(staged + kCodeBytes + 4 * (i * kWarpSize + lane_), scales_[i] + word,
                    word >= weights_.scale_bytes());
    });
  }

  // For row 8i + g.
  __device__ __forceinline__ typename Weights::Piece read(const char* staged, uint32_t piece, int i) const {
    const int first = weights_.scale_offset(piece);
    const int in_words = misalignment(skews_[i], first) + weights_.scale_offset(piece + lane_ % 4) - first;
    const uint32_t scales = weights_.read_scales(
        staged + kCodeBytes + (8 * i + lane_ / 4) * ProductGrid::kStepScaleBytes + in_words);
    // A word that straddles two rows could bring the next one's NaN.
    return {shared_at<Vector<4>>(staged + 16 * (i * kWarpSize + lane_)),
            Weights::kHasWholeWords || piece + lane_ % 4 < grid_.pieces ? scales : 0};
  }

 private:
  static __device__ __forceinline__ int skew_of(const char* scales) {
    return reinterpret_cast<uintptr_t>(scales) & 3;
  }

  // A step of FP4 has whole words of scales.
  static __device__ __forceinline__ int misalignment(int skew, int offset) {
    return Weights::kHasWholeWords ? 0 : Weights::Element::kBits == 4 ? skew : (skew + offset) & 3;
  }

  const ProductGrid& grid_;
  const Weights& weights_;
  uint32_t lane_;
  const char *codes_[kRows], *scales_[RowTiles];
  int skews_[kRows];
};

// A step of each of a batch's tokens, which the warps along y copy together, `Copies` at a time.
template <class Element, int Copies>
class StagedTokens {
 public:
  static constexpr uint32_t kPieceOctets = 16 / Element::kBits, kOctets = kStepPieces * kPieceOctets;
  static constexpr uint32_t kTokenBytes = 16 * kOctets;

  __device__ __forceinline__ StagedTokens(const ProductGrid& grid, DenseRows x, uint32_t first_token)
      : grid_(grid), stride_(x.stride) {
    const uint32_t lane = threadIdx.x % kWarpSize, octet = lane % kOctets;
    const uint32_t token = threadIdx.y * kWarpTokens + lane / kOctets;
    left_ = min(grid.batch_tokens, grid.tokens - first_token) - token;
    source_ = kept_in_registers(x.data + (first_token + token) * x.stride + 16 * octet);
    piece_ = octet / kPieceOctets;
    target_ = offset_of(token, octet);
    read_ = offset_of(min(lane / 4, grid.batch_tokens - 1), lane % 4 * kPieceOctets);
  }

  __device__ __forceinline__ void start_copies(char* staged, uint32_t piece) const {
    const auto start_from = [&](int first) {
      const char* source = source_ + size_t{piece} * (16 * kPieceOctets) + first * stride_;
      unrolled<kCopies>([&](int i) {
        start_copy<16>(staged + target_ + (first + i * kTokensAtOnce) * kTokenBytes, source,
                       piece + piece_ >= grid_.pieces, first + i * static_cast<int>(kTokensAtOnce) < left_);
        source += kTokensAtOnce * stride_;
      });
    };
    start_from(0);
    const uint32_t block_tokens = blockDim.y * kWarpTokens;
#pragma unroll 1
    for (uint32_t first = block_tokens; __builtin_expect(first < grid_.batch_tokens, 0);
         first += block_tokens)
      start_from(first);
  }

  // Of token 8 * tile + g. What is read for a token past the end reaches only that token's sums.
  __device__ __forceinline__ Words<4> read(const char* staged, int tile, int octet) const {
    return shared_at<Vector<4>>(staged + (read_ ^ 16 * octet) + 8 * tile * kTokenBytes);
  }

 private:
  static constexpr uint32_t kTokensAtOnce = kWarpSize / kOctets,
                            kCopies = ceil_div(2 * Copies, kTokensAtOnce);
  static constexpr uint32_t kWarpTokens = kCopies * kTokensAtOnce;

  // The octets of a piece are shuffled, so that eight lanes' reads meet no bank twice.
  static __device__ __forceinline__ uint32_t offset_of(uint32_t token, uint32_t octet) {
    return token * kTokenBytes + 16 * (octet ^ (token % 2 * (kPieceOctets / 2) + octet / 8));
  }

  const ProductGrid& grid_;
  const char* source_;
  int64_t stride_;
  int left_;
  uint32_t piece_, target_, read_;
};

// The output column that a thread finishes. What it needs is loaded at the start, since that too comes from
// memory.
template <int RowTiles, class Weights>
class OutputColumn {
 public:
  __device__ __forceinline__ OutputColumn(const ProductGrid& grid, const Weights& weights,
                                          const Broadcast& bias, uint32_t first_row)
      : row_(first_row + threadIdx.x % kRows) {
    if (row_ >= grid.rows) return;
    global_scale_ = weights.global_scale(row_);
    if (bias.is_present())
      bias_ = load_row_value<List<T, F32>>(bias.dtype,
                                           bias.rows.data + size_t{row_} * (bias.dtype == T::kId ? 2 : 4));
  }

  // Adds up the sums of the warps along x. The whole block calls it.
  template <int TokenTiles>
  __device__ __forceinline__ void store(const float (&sums)[TokenTiles][RowTiles][4], char* shared,
                                        const ProductGrid& grid, DenseRows output,
                                        uint32_t first_token) const {
    using Part = float[8 * TokenTiles][kRows + ProductGrid::kSumPadding];
    const uint32_t lane = threadIdx.x % kWarpSize, warps = blockDim.x / kWarpSize;
    Part* parts = reinterpret_cast<Part*>(shared) + threadIdx.y * warps;
    __syncthreads();
    unrolled<TokenTiles>([&](int tile) {
      unrolled<4 * RowTiles>([&](int i) {
        parts[threadIdx.x / kWarpSize][8 * tile + lane % 4 * 2 + i % 2][i / 2 * 8 + lane / 4] =
            sums[tile][i / 4][i % 4];
      });
    });
    __syncthreads();

    const uint32_t tokens = row_ < grid.rows ? min(grid.batch_tokens, grid.tokens - first_token) : 0;
    const float factor = Weights::sum_factor(global_scale_);
#pragma unroll 1
    for (uint32_t token = threadIdx.x / kRows; token < tokens; token += blockDim.x / kRows) {
      float total = 0;
#pragma unroll 4
      for (uint32_t warp = 0; warp < warps; ++warp) total += parts[warp][token][threadIdx.x % kRows];
      global_at<uint16_t>(output.at<T>(first_token + token, row_)) = encode_one<T>(total * factor + bias_);
    }
  }

 private:
  using T = typename Weights::Value;
  static constexpr int kRows = 16 * RowTiles;

  uint32_t row_;
  float global_scale_ = 1, bias_ = 0;
};

template <Product Size, class Weights>
__global__ void __maxnreg__(tile_of(Size).registers)
    product_kernel(NextKernel next, const __grid_constant__ ProductGrid grid,
                   const __grid_constant__ Weights weights, const __grid_constant__ sinks::Multiply sink) {
  using T = typename Weights::Value;
  constexpr ProductTile kTile = tile_of(Size);
  extern __shared__ __align__(128) char shared[];
  const uint32_t band = grid.by_batches.divide(blockIdx.x);
  const uint32_t first_row = (band * blockDim.y + threadIdx.y) * kTile.rows();
  const uint32_t first_token = (blockIdx.x - band * grid.batches) * grid.batch_tokens;
  const uint32_t warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
  const StagedWeights<kTile.row_tiles, Weights> rows(grid, weights, first_row);
  const StagedTokens<typename Weights::Element, kTile.copies> tokens(grid, sink.x, first_token);
  char* const of_rows = shared + (threadIdx.y * warps + warp) * rows.kBytes;
  char* const of_tokens =
      shared + blockDim.y * warps * rows.kBytes + warp * grid.batch_tokens * tokens.kTokenBytes;
  const uint32_t turn_pieces = warps * kStepPieces;
  const auto start_copies = [&](uint32_t piece, uint32_t stage) {
    rows.start_copies(of_rows + stage, piece);
    tokens.start_copies(of_tokens + stage, piece);
    end_batch_of_copies();
  };
  uint32_t piece = warp * kStepPieces;
  wait_for_earlier_kernels(next);
  unrolled<kTile.stages - 1>(
      [&](int turn) { start_copies(piece + turn * turn_pieces, turn * grid.stage_bytes); });
  const OutputColumn<kTile.row_tiles, Weights> output(grid, weights, sink.bias, first_row);

  float sums[kTile.token_tiles][kTile.row_tiles][4] = {};
  uint32_t stage = 0, free_stage = (kTile.stages - 1) * grid.stage_bytes;
#pragma unroll 1
  for (uint32_t turn = 0; turn < grid.turns; ++turn, piece += turn_pieces) {
    wait_for_all_copies_but<kTile.stages - 2>();
    __syncthreads();
    typename Weights::Piece pieces[rows.kRows];
    unrolled<rows.kRows>([&](int i) { pieces[i] = rows.read(of_rows + stage, piece, i); });
    start_copies(piece + (kTile.stages - 1) * turn_pieces, free_stage);

    unrolled<Weights::kOctets>([&](int octet) {
      Words<4> pairs[rows.kRows];
      unrolled<rows.kRows>([&](int i) { pairs[i] = weights.decode(pieces[i], octet); });
      unrolled<kTile.token_tiles>([&](int tile) {
        const Words<4> column = tokens.read(of_tokens + stage, tile, octet);
        unrolled<2 * kTile.row_tiles>([&](int j) {
          const int half = j / kTile.row_tiles * 2, i = j % kTile.row_tiles;
          multiply_tiles<T>(sums[tile][i], pairs[2 * i].at + half, pairs[2 * i + 1].at + half,
                            column.at + half);
        });
      });
    });
    free_stage = stage;
    stage = stage == (kTile.stages - 1) * grid.stage_bytes ? 0 : stage + grid.stage_bytes;
  }
  wait_for_all_copies_but<0>();
  output.store(sums, shared, grid, sink.output, first_token);
}

}  // namespace quantops::cuda
