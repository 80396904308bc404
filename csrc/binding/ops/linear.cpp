// x @ W.T + bias, for weights that stay quantized.
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "binding/checks.h"
#include "binding/derivatives.h"
#include "binding/float32_sums.h"
#include "binding/stored.h"

namespace quantops::binding {
namespace {

Stored checked_weights(const Call& call, const Tensor& x, const Tensor& q, const Tensor& scale,
                       const Stored::Groups& groups, int64_t tile_rows) {
  const FormatSpec& format = checked_format(call, groups.format);
  if (q.dim() != 2) call.fail("expected q to be a matrix, got shape ", q.sym_sizes());
  const SymInt columns = q.sym_size(1) * (format.is_fp4() ? 2 : 1);
  if (!holds(x.sym_size(-1).sym_eq(columns)))
    call.fail("expected q to hold the ", x.sym_size(-1), " columns of x, got ", columns, " in shape ",
              q.sym_sizes());
  if (checked_size(call, "tile_rows", tile_rows) == 1) return Stored(call, q, scale, groups);
  if (format.id != Format::kFp8)
    call.fail("expected tile_rows to be 1 for format '", format.name, "', got ", tile_rows);
  check_global_scale(call, format, groups.global_scale, q.sym_sizes());
  return Stored(call, q, scale, tile_rows, checked_group_size(call, format, groups.size));
}

// The kernels read x with one stride, and on CUDA in aligned chunks. It is small beside the weights.
DenseRows as_tokens(Call& call, const Tensor& x) {
  const Rows rows = as_rows(call, x, Access::kRead);
  const bool is_aligned = (reinterpret_cast<int64_t>(rows.data) | rows.stride) % 16 == 0;
  if (rows.is_dense() && (is_aligned || x.is_cpu() || x.size(-1) % 8 != 0)) return DenseRows(rows);
  if (call.is_logging) call.log("copy: x is made contiguous and aligned");
  return DenseRows(as_rows(call, call.keep(x.clone(at::MemoryFormat::Contiguous)), Access::kRead));
}

// Decodes rows [first, first + count) of the weights. They start a band of tiles, or lie within one.
void decode_slab(Call& call, Job job, int64_t first, const Tensor& slab) {
  auto& weights = std::get<producers::Decode>(job.producer);
  weights.codes.data = weights.codes.at(first);
  weights.scales.rows.data = weights.scales.rows.at(first / weights.tiling.tile_rows);
  weights.global_scale.rows.data = weights.global_scale.rows.at(first);
  job.dtype = to_dtype(slab.scalar_type());
  job.rows = slab.size(0);
  job.sink = sinks::Store{as_rows(call, slab, Access::kWrite)};
  call.run(job);
}

void multiply_into(Tensor output, const Tensor& x, const Tensor& weights, const Tensor& bias) {
  if (bias.defined())
    at::addmm_out(output, bias, x, weights.t());
  else
    at::mm_out(output, x, weights.t());
}

// On CUDA, the product has the dtype of x. On CPU it is wider, and takes a few tokens at a time.
void multiply_in_slabs(Call& call, const Job& job, const Tensor& x, const Tensor* bias,
                       const Tensor& output) {
  constexpr int64_t kCudaSlabBytes = 256'000'000, kCpuSlabValues = 1 << 22, kCpuTokens = 1024,
                    kAlignedRows = 256;
  if (call.is_logging) call.log("fallback: the weights are decoded in slabs, and torch multiplies");
  const ScalarType wide = x.is_cuda() ? x.scalar_type() : full_precision_on_cpu();
  const int64_t band_rows = std::get<producers::Decode>(job.producer).tiling.tile_rows;
  const int64_t fitting =
      std::max<int64_t>((x.is_cuda() ? kCudaSlabBytes / x.element_size() : kCpuSlabValues) / job.cols, 1);
  const int64_t most_rows =
      std::min(fitting > kAlignedRows ? fitting / kAlignedRows * kAlignedRows : fitting, job.rows);
  const Tensor buffer = call.temporary({most_rows, job.cols}, x.is_cuda() ? wide : at::kFloat);
  const Tensor tokens = x.reshape({-1, job.cols}), results = output.view({-1, job.rows});
  const Tensor biases = bias ? bias->to(wide) : Tensor();

  for (int64_t first = 0, count = 0; first < job.rows; first += count) {
    const bool takes_bands = first % band_rows == 0 && most_rows >= band_rows;
    count = std::min(job.rows - first, takes_bands ? most_rows / band_rows * band_rows
                                                   : std::min(most_rows, band_rows - first % band_rows));
    const Tensor slab = buffer.narrow(0, 0, count), columns = results.narrow(1, first, count);
    const Tensor its_bias = bias ? biases.narrow(0, first, count) : Tensor();
    decode_slab(call, job, first, slab);
    if (x.is_cuda()) {
      const Float32Sums whatever_the_flags;
      multiply_into(columns, tokens, slab, its_bias);
      continue;
    }
    const Tensor weights = slab.to(wide);
    const int64_t step = std::clamp<int64_t>(kCpuSlabValues / std::max(job.cols, count), 1, kCpuTokens);
    for (int64_t token = 0; token < tokens.size(0); token += step) {
      const Tensor some = tokens.slice(0, token, token + step).to(wide),
                   sums = some.new_empty({some.size(0), count});
      multiply_into(sums, some, weights, its_bias);
      columns.slice(0, token, token + step).copy_(sums);
    }
  }
}

void linear(Call& call, const Tensor& x, const Tensor& q, const Tensor& scale, std::string_view format,
            std::optional<int64_t> group_size, const Tensor* global_scale, const Tensor* bias,
            int64_t tile_rows) {
  check_floats(call, "x", x, 1);
  const Stored weights =
      checked_weights(call, x, q, scale, {format, group_size, std::nullopt, global_scale}, tile_rows);
  if (bias != nullptr) {
    check_dtype(call, "bias", bias->scalar_type(), {x.scalar_type(), at::kFloat});
    check_shape(call, "bias", *bias, {q.sym_size(0)});
  }
  const Tensor& output = call.result(with_last(x.sym_sizes(), q.sym_size(0)), x.scalar_type());
  if (!call.start()) return;
  if (x.numel() == 0) {
    bias ? output.copy_(*bias) : output.zero_();
    return;
  }

  Job job = weights.job(call, x.scalar_type());
  const Tensor target =
      output.dim() == 2 && output.stride(1) == 1 ? output : dense(call, output, Access::kWrite);
  job.sink = sinks::Multiply{as_tokens(call, x), DenseRows(as_rows(call, target, Access::kWrite)),
                             x.numel() / job.cols, bias ? as_one_row(call, *bias) : Broadcast{}};
  if (!call.run(job)) multiply_in_slabs(call, job, x, bias, target);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  define(library,
         {"linear",
          "Tensor x, Tensor q, Tensor scale, str format, int? group_size=None, Tensor? global_scale=None, "
          "Tensor? bias=None, int tile_rows=1",
          {"output"},
          boxed(linear),
          linear_derivative});
}

}  // namespace quantops::binding
