// Plans the product of a few tokens and quantized weights.
#include "cuda/plan/planner.h"
#include "cuda/plan/tuning.h"

namespace quantops::cuda {
namespace {

constexpr int kFirstWithAsyncCopies = 80;
constexpr int kReservedSharedBytes = 1024;  // by the driver, for each block

bool is_aligned(const char* data, int64_t offset, int64_t bytes) {
  return (reinterpret_cast<int64_t>(data) | offset) % bytes == 0;
}

// Scales are copied in aligned words, none of which may reach outside the tensor.
bool has_scales_in_words(const producers::Decode& weights, int64_t rows) {
  const ScaleView& scales = weights.scales;
  const int64_t size = bytes_of(scales.dtype), last_band = (rows - 1) / weights.tiling.tile_rows;
  if (scales.groups > 1 && scales.group_stride != size) return false;
  return is_aligned(scales.rows.data, last_band * scales.rows.stride + scales.groups * size, 4) &&
         (scales.dtype == DType::kE8M0 || scales.rows.stride % 4 == 0);
}

// The format whose kernels can read these weights in whole pieces. Those for FP8 also take MXFP8.
std::optional<Format> format_of(const producers::Decode& weights, int64_t cols) {
  const int64_t piece = 128 / bits_of(weights.element), group_size = weights.tiling.group_size(cols);
  if (!is_aligned(weights.codes.data, weights.codes.stride, 16) || cols % piece != 0) return std::nullopt;
  if (weights.element == DType::kE2M1) {
    const Format format = weights.scales.dtype == DType::kE8M0 ? Format::kMxfp4 : Format::kNvfp4;
    return group_size == spec_of(format).group_size ? std::optional(format) : std::nullopt;
  }
  // A step has room for two scales.
  if ((group_size % (2 * piece) != 0 && group_size != cols) || weights.element == DType::kE5M2)
    return std::nullopt;
  return weights.element == DType::kInt8 ? Format::kInt8 : Format::kFp8;
}

// In warps: along a row's steps, and along the rows.
struct Block {
  Product product;
  int across, down;
};

// The warps down a block that has a multiprocessor to itself, so that all waves are equally full.
int evenly_spread(int64_t warps, int multiprocessors, int most) {
  const int64_t each = ceil_div(warps, multiprocessors);
  return static_cast<int>(ceil_div(each, ceil_div(each, most)));
}

// Few rows need more warps on each to fill the GPU. With many, warps share the tokens instead.
Block fastest_block(int64_t tokens, int64_t rows, Format format, int multiprocessors) {
  using enum Product;
  const bool is_fp4 = spec_of(format).is_fp4();
  const int64_t share = rows / multiprocessors, bands = ceil_div(rows, tile_of(kThirtyTwoTokens).rows());
  const bool is_short = share <= tuning::kShortProductShare, is_tall = share >= tuning::kTallProductShare;
  const bool is_very_tall = share >= 2 * tuning::kTallProductShare;
  if (tokens <= 8) return {kEightTokens, is_fp4 && !is_short ? 4 : 8, 1};
  if (tokens <= 16) {
    const Product product = format == Format::kNvfp4 ? kSixteenOfNvfp4 : kSixteenTokens;
    if (is_fp4 && is_very_tall) return {product, 2, 2};
    if (format == Format::kNvfp4) return {product, is_short ? 8 : 4, is_short || is_tall ? 2 : 1};
    return {product, (is_fp4 ? is_short : !is_tall) ? 8 : 4, 1};
  }
  if (!is_tall) return {kThirtyTwoTokens, 4, evenly_spread(bands * ceil_div(tokens, 32), multiprocessors, 4)};
  if (tokens <= 32) return {kThirtyTwoTokens, is_very_tall ? 2 : 1, 2};
  return {kSixtyFourTokens, 1, evenly_spread(bands, multiprocessors, 8)};
}

}  // namespace

bool plan_product(Planner& planner, const sinks::Multiply& sink) {
  const Job& job = planner.job;
  const auto& weights = std::get<producers::Decode>(job.producer);
  const std::optional<Format> format = format_of(weights, job.cols);
  if (!format || !has_scales_in_words(weights, job.rows) || planner.code_path < kFirstWithAsyncCopies ||
      sink.tokens > tuning::kMostProductTokens || std::max(job.rows, job.cols) > 1 << 30)
    return false;
  const int bits = bits_of(weights.element);
  auto [product, across, down] = fastest_block(sink.tokens, job.rows, *format, planner.multiprocessors);
  const auto choice = Planner::look_up({Shape::kProduct,
                                        Addressing::kDense,
                                        job.dtype,
                                        {ProducerKind::kWeights, *format},
                                        {SinkKind::kMultiply, product}});
  if (!choice) return false;

  const ProductTile tile = tile_of(product);
  ProductGrid grid = {};
  grid.rows = static_cast<uint32_t>(job.rows);
  grid.tokens = static_cast<uint32_t>(sink.tokens);
  grid.pieces = static_cast<uint32_t>(job.cols * bits / 128);
  grid.batch_tokens = product == Product::kEightTokens ? grid.tokens : tile.tokens();
  grid.batches = static_cast<uint32_t>(ceil_div(sink.tokens, tile.tokens()));
  grid.by_batches = Divider32(grid.batches);
  const int64_t steps = ceil_div(grid.pieces, ProductGrid::kPiecesPerStep);
  across = static_cast<int>(at_most<int64_t>(across, steps));
  int shared_bytes = 0;
  for (;; (across > 1 ? across : down) /= 2) {
    grid.stage_bytes =
        across * (down * tile.rows() * (ProductGrid::kStepCodeBytes + ProductGrid::kStepScaleBytes) +
                  grid.batch_tokens * ProductGrid::kStepCodeBytes * 16 / bits);
    const int sum_bytes = across * down * tile.tokens() * (tile.rows() + ProductGrid::kSumPadding) * 4;
    shared_bytes = at_least<int>(tile.stages * grid.stage_bytes, sum_bytes);
    if (shared_bytes <= planner.shared_bytes) break;
  }
  grid.turns = static_cast<uint32_t>(ceil_div(steps, across));
  const int64_t blocks = ceil_div(job.rows, tile.rows() * down) * grid.batches;
  // Blocks that start early go wherever there is room, so none is left beyond a multiprocessor's share.
  const int64_t share = ceil_div(blocks, planner.multiprocessors);
  shared_bytes =
      at_least(shared_bytes, static_cast<int>((planner.shared_bytes + kReservedSharedBytes) / (share + 1)) -
                                 kReservedSharedBytes + 256);
  planner.add(*choice, blocks, kWarpSize * across, down, grid).shared_bytes = shared_bytes;
  return true;
}

}  // namespace quantops::cuda
