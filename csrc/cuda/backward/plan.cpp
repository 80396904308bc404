#include "cuda/backward/plan.h"

#include <bit>

namespace quantops::cuda::backward {
namespace {

// A block takes several short rows at once, up to this many threads.
constexpr int kNormThreads = 256;
// For each gradient that a block sums. This keeps the partial sums to half the size of a 16-bit input.
constexpr int kLeastRowsPerBlock = 4;

constexpr DType kDTypes[] = {DType::kBF16, DType::kF16, DType::kF32};
constexpr const char* kAddingName = "column sums";

template <int Strides>
bool is_aligned(const StridedRows<Strides>& rows) {
  int64_t bits = reinterpret_cast<int64_t>(rows.data) | rows.stride;
  for (const Batches& each : rows.batches) bits |= each.gap;
  return bits % kChunkBytes == 0;
}

bool are_aligned(int64_t cols, DType dtype, const auto&... rows) {
  return cols * bytes_of(dtype) % kChunkBytes == 0 && (is_aligned(rows) && ...);
}

// Each of a multiprocessor's four schedulers has its own registers.
int resident_blocks(const NormKernel& kernel, int threads) {
  constexpr int kSchedulers = 4, kRegistersPerLane = 512;
  return kSchedulers * (kRegistersPerLane / kernel.registers()) / (threads / kWarpSize);
}

std::string operands_of(bool is_aligned, DType dtype) {
  return std::string(is_aligned ? ", aligned " : ", unaligned ") + quantops::name_of(dtype);
}

std::string name_of(const ActivationKernel& kernel) {
  constexpr const char* kLayouts[] = {"plain", "gated", "interleaved"};
  return "activation backward" + operands_of(kernel.is_aligned, kernel.dtype) + ": " +
         kLayouts[static_cast<int>(kernel.layout)];
}

std::string name_of(const NormKernel& kernel) {
  return (kernel.is_long ? "long norm backward" : "norm backward") +
         operands_of(kernel.is_aligned, kernel.dtype) + (kernel.has_options ? ": any norm" : ": RMS norm") +
         (kernel.may_add ? std::string(", ") + quantops::name_of(kernel.sum_dtype) + " sum" : "");
}

std::string line(const std::string& kernel, int64_t rows, int64_t cols, const LaunchShape& shape) {
  return kernel + "; " + std::to_string(rows) + " x " + std::to_string(cols) + shape.describe();
}

}  // namespace

ActivationPlan make_plan(const ActivationBackward& pass, GpuFacts) {
  const bool aligned =
      are_aligned(pass.cols, pass.dtype, pass.x, pass.up, pass.gradient, pass.to_x, pass.to_up);
  const int64_t per_row = ceil_div(pass.cols, values_per_chunk(8 * bytes_of(pass.dtype), pass.layout));
  const int64_t blocks = ceil_div(pass.rows * per_row, kActivationThreads * chunks_per_thread(pass.layout));
  return {{pass.dtype, pass.layout, aligned}, {per_row, Divider64(per_row)}, {blocks, kActivationThreads}};
}

NormPlan make_plan(const NormBackward& pass, GpuFacts gpu) {
  const bool aligned = are_aligned(pass.cols, pass.dtype, pass.x, pass.gradient, pass.residual,
                                   pass.sum_gradient, pass.to_x, pass.to_residual, pass.weight.rows);
  const int64_t shares = ceil_div(pass.cols, kShare);
  const bool is_long = shares > kMostNormThreads, is_general = is_long || !aligned;
  const NormKernel kernel = {.dtype = pass.dtype,
                             .sum_dtype = pass.sum_dtype,
                             .is_aligned = aligned,
                             .is_long = is_long,
                             .may_add = is_general || pass.adds(),
                             .has_options = is_general || pass.centers || pass.to_bias.is_wanted()};

  // A row has whole warps, or a power of two of one warp's lanes.
  const int lanes = is_long              ? kNormThreads
                    : shares < kWarpSize ? std::bit_ceil(static_cast<unsigned>(shares))
                                         : round_up(shares, kWarpSize);
  const int rows_at_once = at_least(kNormThreads / lanes, 1), threads = lanes * rows_at_once;
  const int sums = pass.column_sums();
  const int64_t wave = int64_t{gpu.multiprocessors} * resident_blocks(kernel, threads);
  const int64_t blocks =
      at_most(ceil_div(pass.rows, at_least(rows_at_once, sums * kLeastRowsPerBlock)), wave);
  const int shared_bytes = is_long ? 0 : threads * kShare * sizeof(float);

  NormPlan plan = {kernel, {blocks, lanes, rows_at_once, shared_bytes, sums != 0}, std::nullopt};
  if (sums != 0) plan.adding = {sums * ceil_div(pass.cols, kWarpSize), kWarpSize, kThreadsPerColumn};
  return plan;
}

std::vector<std::string> describe(const ActivationBackward& pass, const ActivationPlan& plan) {
  return {line(name_of(plan.kernel), pass.rows, pass.cols, plan.shape)};
}

std::vector<std::string> describe(const NormBackward& pass, const NormPlan& plan) {
  std::vector<std::string> lines = {line(name_of(plan.kernel), pass.rows, pass.cols, plan.shape)};
  if (plan.adding)
    lines.push_back(line(kAddingName, plan.shape.blocks, pass.column_sums() * pass.cols, *plan.adding));
  return lines;
}

std::vector<std::string> kernel_names() {
  std::vector<std::string> names = {kAddingName};
  for (const DType dtype : kDTypes) {
    for (const bool aligned : {true, false}) {
      for (const UpLayout layout : {UpLayout::kNone, UpLayout::kApart, UpLayout::kInterleaved})
        names.push_back(name_of(ActivationKernel{dtype, layout, aligned}));
      for (const DType sum_dtype : kDTypes) {
        for (int flags = 0; flags < 8; ++flags) {
          const NormKernel kernel = {dtype,           sum_dtype, aligned, (flags & 1) != 0, (flags & 2) != 0,
                                     (flags & 4) != 0};
          if (kernel.is_compiled()) names.push_back(name_of(kernel));
        }
      }
    }
  }
  return names;
}

}  // namespace quantops::cuda::backward
