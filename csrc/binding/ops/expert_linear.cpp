// `linear`, with the weights of the expert that each token chose.
#include "binding/checks.h"
#include "binding/derivatives.h"
#include "binding/expert_loop.h"
#include "binding/gemm_operands.h"

namespace quantops::binding {
namespace {

void check_slots(const Call& call, const Tensor& x, const Tensor& expert_indices) {
  check_dtype(call, "x", x.scalar_type(), kFloatTypes);
  if (x.dim() != 2 && x.dim() != 3)
    call.fail("expected x to be [tokens, K] or [tokens, k, K], got shape ", x.sym_sizes());
  check_integers(call, "expert_indices", expert_indices);
  if (expert_indices.dim() != 2)
    call.fail("expected expert_indices to be [tokens, k], got shape ", expert_indices.sym_sizes());
  check_shape(call, "expert_indices", expert_indices,
              {x.sym_size(0), x.dim() == 3 ? x.sym_size(1) : expert_indices.sym_size(1)});
  if (const auto slots = expert_indices.sym_numel().maybe_as_int(); slots > INT32_MAX)
    call.fail("expected expert_indices to have under 2^31 elements, got ", *slots);
}

void write_biases(const Tensor& expert_indices, const Tensor& bias, const Tensor& output) {
  const Tensor nearest = expert_indices.clamp(0, bias.size(0) - 1);
  output.copy_(bias.index_select(0, nearest.flatten()).view(output.sizes()));
  output.masked_fill_(nearest.ne(expert_indices).unsqueeze(-1), 0);
}

void expert_linear(Call& call, const Tensor& x, const Tensor& expert_indices, const Tensor& q,
                   const Tensor& scale, std::string_view format, std::optional<int64_t> group_size,
                   const Tensor* global_scale, const Tensor* bias, int64_t tile_rows,
                   Keyword<const Tensor*> zero_point) {
  check_slots(call, x, expert_indices);
  if (q.dim() != 3) call.fail("expected q to be a stack of matrices, got shape ", q.sym_sizes());
  check_columns(call, x, q, checked_format(call, format));
  const StackedWeights weights(call, q, scale,
                               {format, group_size, std::nullopt, global_scale, zero_point.value}, tile_rows);
  if (bias != nullptr) {
    check_dtype(call, "bias", bias->scalar_type(), {x.scalar_type(), at::kFloat});
    check_shape(call, "bias", *bias, {q.sym_size(0), q.sym_size(1)});
  }
  const Tensor& output =
      call.result({x.sym_size(0), expert_indices.sym_size(1), q.sym_size(1)}, x.scalar_type());
  if (!call.start()) return;
  if (q.numel() == 0) {
    bias && bias->numel() != 0 ? write_biases(expert_indices, *bias, output) : void(output.zero_());
    return;
  }

  Rows results = as_rows(call, output, Access::kWrite);
  if (!results.is_dense()) results = as_rows(call, dense(call, output, Access::kWrite), Access::kWrite);
  GroupedGemm grouped = {.gemm = {.dtype = to_dtype(x.scalar_type()),
                                  .m = expert_indices.numel(),
                                  .n = q.size(1),
                                  .k = x.size(-1),
                                  .x = as_tokens(call, x),
                                  .weights = {},
                                  .epilogue = {.bias = {}, .output = DenseRows(results)}},
                         .experts = q.size(0),
                         .strides = {},
                         .expert_indices = {dense(call, expert_indices, Access::kRead).const_data_ptr(),
                                            expert_indices.scalar_type() == at::kLong},
                         .slots_per_row = x.dim() == 2 ? expert_indices.size(1) : 1};
  weights.describe(call, grouped);
  if (bias != nullptr) {
    const Rows biases = as_rows(call, *bias, Access::kRead);
    grouped.gemm.epilogue.bias = {{biases.data, 0, {}}, to_dtype(bias->scalar_type()), q.size(1) > 1};
    grouped.strides.bias = biases.stride;
  }
  if (!call.try_run(grouped)) multiply_expert_by_expert(call, grouped, x.scalar_type(), bias);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  define(library,
         {"expert_linear",
          {"Tensor x, Tensor expert_indices, Tensor q, Tensor scale, str format, int? group_size=None, "
           "Tensor? global_scale=None, Tensor? bias=None, int tile_rows=1",
           "Tensor? zero_point=None"},
          {"output"},
          boxed(expert_linear),
          expert_linear_derivative});
}

}  // namespace quantops::binding
