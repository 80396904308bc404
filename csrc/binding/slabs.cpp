// Sums are float32 whatever torch's precision flags say. The flags belong to the whole process, and compiled
// code guards on them, so they are only ever read: the choice of dtypes gets around them.
#include "binding/slabs.h"

#include <ATen/Context.h>
#include <ATen/ops/add.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include <bit>
#include <cmath>

#include "binding/operands.h"
#include "cpu/bfloat16_products.h"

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

// A bias takes three columns. Padding to this many keeps rows on cache lines, and fills AMX's tiles.
constexpr int64_t kBiasColumns = 3, kAlignedColumns = 32;
constexpr int64_t kMostCopiedTokenBytes = 128 << 20;

bool multiplies_in_bfloat16(const Tensor& x) {
  return x.is_cpu() && x.scalar_type() == at::kBFloat16 && cpu::has_bfloat16_products() && at::hasMKLDNN() &&
         at::globalContext().userEnabledMkldnn();
}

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

// Calls body(first, count) on slabs of at most `most_rows`, which hold whole bands or lie within one.
void for_each_slab(const Gemm& gemm, int64_t most_rows, c10::function_ref<void(int64_t, int64_t)> body) {
  const int64_t band_rows = gemm.weights.tiling.tile_rows;
  for (int64_t first = 0, count = 0; first < gemm.n; first += count) {
    const bool takes_bands = first % band_rows == 0 && most_rows >= band_rows;
    count = std::min(gemm.n - first, takes_bands ? most_rows / band_rows * band_rows
                                                 : std::min(most_rows, band_rows - first % band_rows));
    body(first, count);
  }
}

int64_t rows_of_slab(int64_t slab_bytes, int64_t row_bytes, int64_t n) {
  const int64_t fitting = std::max<int64_t>(slab_bytes / row_bytes, 1);
  return std::min(fitting > kAlignedRows ? fitting / kAlignedRows * kAlignedRows : fitting, n);
}

// Writes each float32 bias as a row of bfloat16 terms, whose sum is exactly that bias.
void split_bias(const float* bias, const Tensor& terms) {
  auto rows = terms.accessor<at::BFloat16, 2>();
  for (int64_t row = 0; row < terms.size(0); ++row) {
    float rest = bias[row];
    for (int64_t i = 0; i < kBiasColumns; ++i) {
      const bool is_finite = std::isfinite(rest);
      const float term = is_finite ? std::bit_cast<float>(std::bit_cast<uint32_t>(rest) & 0xFFFF0000) : rest;
      rows[row][i] = term;
      rest = is_finite ? rest - term : 0;
    }
  }
}

// On CPU, torch's bfloat16 GEMM rounds its float32 sums itself, and takes no float32 bias. So the bias joins
// the sums as further columns of the weights, which meet columns of ones in x.
void multiply_bfloat16_on_cpu(Call& call, const Gemm& gemm, const Tensor& tokens, const Tensor* bias,
                              const Tensor& results) {
  const int64_t k = gemm.k, width = bias ? quantops::round_up(k + kBiasColumns, kAlignedColumns) : k;
  const int64_t tokens_at_once = std::clamp<int64_t>(kMostCopiedTokenBytes / (2 * width), 1, gemm.m);
  const Tensor buffer =
      call.temporary({rows_of_slab(kCpuSlabBytes, 2 * width, gemm.n), width}, at::kBFloat16);
  Tensor padded, biases;
  if (bias) {
    padded = call.temporary({tokens_at_once, width}, at::kBFloat16);
    padded.slice(1, k).zero_().narrow(1, 0, kBiasColumns).fill_(1);
    buffer.slice(1, k).zero_();
    biases = bias->to(at::kFloat).contiguous();
  }
  for (int64_t token = 0; token < gemm.m; token += tokens_at_once) {
    Tensor some = tokens.slice(0, token, token + tokens_at_once);
    if (bias) padded.narrow(0, 0, some.size(0)).narrow(1, 0, k).copy_(some);
    some = bias ? padded.narrow(0, 0, some.size(0)) : some.contiguous();
    for_each_slab(gemm, buffer.size(0), [&](int64_t first, int64_t count) {
      const Tensor slab = buffer.narrow(0, 0, count);
      decode_slab(call, gemm.weights, first, slab.narrow(1, 0, k));
      if (bias) split_bias(biases.const_data_ptr<float>() + first, slab.slice(1, k));
      Tensor block = results.narrow(0, token, some.size(0)).narrow(1, first, count);
      at::mm_out(block, some, slab.t());
    });
  }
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
  if (multiplies_in_bfloat16(x)) return multiply_bfloat16_on_cpu(call, gemm, tokens, bias, results);
  const ScalarType operands = operand_dtype(x), decoded = operands == at::kDouble ? at::kFloat : operands;
  const bool has_one_dtype =
      x.is_cuda() && operands == x.scalar_type() && (!bias || bias->scalar_type() == operands);

  const int64_t slab_bytes = x.is_cuda() ? kCudaSlabBytes : kCpuSlabBytes;
  const int64_t row_bytes = k * c10::elementSize(decoded);
  const int64_t tokens_at_once =
      has_one_dtype ? tokens.size(0) : std::clamp<int64_t>(slab_bytes / row_bytes, 1, kMostTokensAtOnce);
  const int64_t sum_bytes = has_one_dtype ? 0 : std::min(tokens_at_once, tokens.size(0)) * 4;
  const int64_t most_rows = rows_of_slab(slab_bytes, row_bytes + sum_bytes, n);
  const Tensor buffer = call.temporary({most_rows, k}, decoded);

  for_each_slab(gemm, most_rows, [&](int64_t first, int64_t count) {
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
  });
}

}  // namespace quantops::binding
