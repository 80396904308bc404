// Sums are float32 whatever torch's precision flags say. The flags belong to the whole process, and compiled
// code guards on them, so they are only ever read: the choice of dtypes gets around them.
#include "binding/slabs.h"

#include <ATen/Context.h>
#include <ATen/ops/add.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "binding/operands.h"

namespace quantops::binding {
namespace {

// With the sums, this is under 256 MB.
constexpr int64_t kCudaSlabBytes = 239'000'000;
constexpr int64_t kCpuSlabBytes = 16 << 20;
constexpr int64_t kMostTokensAtOnce = 1024;
constexpr int64_t kAlignedRows = 256;
// cuBLAS rounds partial sums only in split-K, which serves outputs that leave multiprocessors idle. One of
// this size is 256 tiles of 128 x 128.
constexpr int64_t kUnsplitOutputs = 1 << 22;

// The dtype in which torch gets `x` and the weights.
ScalarType operand_dtype(const Tensor& x) {
  const at::Context& context = at::globalContext();
  if (x.is_cuda())
    return x.scalar_type() == at::kHalf && context.allowFP16AccumulationCuBLAS() ? at::kFloat
                                                                                 : x.scalar_type();
  const auto precision = context.float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL);
  const bool may_round = precision != at::Float32Precision::NONE && precision != at::Float32Precision::IEEE;
  return may_round ? at::kDouble : at::kFloat;
}

// Decodes the rows of the weights from `first` on. They start a band of tiles, or lie within one.
void decode_slab(Call& call, QuantizedRows weights, int64_t first, const Tensor& slab) {
  weights.codes.data = weights.codes.at(first);
  weights.scales.rows.data = weights.scales.rows.at(first / weights.tiling.tile_rows);
  weights.zero_points.rows.data = weights.zero_points.rows.at(first);
  weights.global_scale.rows.data = weights.global_scale.rows.at(first);
  Job job = job_over(slab);
  job.producer = producers::Decode{weights};
  job.sink = sinks::Store{as_rows(call, slab, Access::kWrite)};
  call.run(job);
}

// The sums reach `output` in a wide dtype, and are rounded once, after the bias is added.
void multiply_through_sums(const Tensor& x, const Tensor& weights, const Tensor& bias, const Tensor& output,
                           int64_t tokens_at_once) {
  for (int64_t first = 0; first < x.size(0); first += tokens_at_once) {
    const Tensor some = x.slice(0, first, first + tokens_at_once).to(weights.scalar_type());
    const Tensor sums =
        weights.element_size() == 2 ? at::mm(some, weights.t(), at::kFloat) : at::mm(some, weights.t());
    Tensor results = output.slice(0, first, first + tokens_at_once);
    bias.defined() ? at::add_out(results, sums, bias) : results.copy_(sums);
  }
}

}  // namespace

void multiply_in_slabs(Call& call, const Gemm& gemm, const Tensor& x, const Tensor* bias,
                       const Tensor& output) {
  if (call.is_logging) call.log("fallback: the weights are decoded in slabs, and torch multiplies");
  const at::NoTF32Guard in_this_thread;
  const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
  const int64_t n = gemm.n, k = gemm.k;
  const Tensor tokens = x.reshape({-1, k}), results = output.view({-1, n});
  const ScalarType operands = operand_dtype(x), decoded = operands == at::kDouble ? at::kFloat : operands;
  const bool has_one_dtype =
      x.is_cuda() && operands == x.scalar_type() && (!bias || bias->scalar_type() == operands);

  const int64_t slab_bytes = x.is_cuda() ? kCudaSlabBytes : kCpuSlabBytes;
  const int64_t row_bytes = k * c10::elementSize(decoded);
  const int64_t tokens_at_once =
      has_one_dtype ? tokens.size(0) : std::clamp<int64_t>(slab_bytes / row_bytes, 1, kMostTokensAtOnce);
  const int64_t sum_bytes = has_one_dtype ? 0 : std::min(tokens_at_once, tokens.size(0)) * 4;
  const int64_t fitting = std::max<int64_t>(slab_bytes / (row_bytes + sum_bytes), 1);
  const int64_t most_rows =
      std::min(fitting > kAlignedRows ? fitting / kAlignedRows * kAlignedRows : fitting, n);
  const Tensor buffer = call.temporary({most_rows, k}, decoded);

  const int64_t band_rows = gemm.weights.tiling.tile_rows;
  for (int64_t first = 0, count = 0; first < n; first += count) {
    const bool takes_bands = first % band_rows == 0 && most_rows >= band_rows;
    count = std::min(n - first, takes_bands ? most_rows / band_rows * band_rows
                                            : std::min(most_rows, band_rows - first % band_rows));
    const Tensor slab = buffer.narrow(0, 0, count),
                 its_bias = bias ? bias->narrow(0, first, count) : Tensor();
    Tensor columns = results.narrow(1, first, count);
    decode_slab(call, gemm.weights, first, slab);
    if (!has_one_dtype || columns.numel() < kUnsplitOutputs)
      multiply_through_sums(tokens, slab.to(operands), its_bias, columns, tokens_at_once);
    else if (bias)
      at::addmm_out(columns, its_bias, tokens, slab.t());
    else
      at::mm_out(columns, tokens, slab.t());
  }
}

}  // namespace quantops::binding
