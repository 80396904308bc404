// The gradient of `expert_linear` for each slot's x: the slot's gradient times its expert's weights.
//
// The slots are sorted into equal tiles of one expert each, and a few tiles at a time get their weights
// decoded. How many tiles there can be follows from the shapes, so the host never reads the indices from a
// GPU.
#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

#include "binding/checks.h"
#include "binding/derivatives.h"
#include "binding/gemm_operands.h"

namespace quantops::binding {
namespace {

constexpr int64_t kMostDecodedValues = 1 << 23;

struct SlotTiles {
  Tensor experts;  // [tiles]
  Tensor slots;    // [tiles, size], padded with the number of slots
};

SlotTiles sort_into_tiles(const Tensor& expert_indices, int64_t experts) {
  const int64_t slots = expert_indices.numel(), size = quantops::ceil_div(slots, experts);
  const auto range = [&](int64_t end) { return at::arange(end, expert_indices.options().dtype(at::kLong)); };
  // Indices that name no expert sort to the two ends, outside every expert's span.
  const auto [sorted, order] = expert_indices.flatten().to(at::kLong).sort(/*stable=*/std::optional(true), 0);
  const Tensor edges = at::searchsorted(sorted, range(experts + 1));
  const Tensor starts = edges.slice(0, 0, experts), ends = edges.slice(0, 1);
  const Tensor counts = (ends - starts + (size - 1)).floor_divide(size), tile_ends = counts.cumsum(0);

  const Tensor tiles = range(tile_ends.is_cpu() ? tile_ends[-1].item<int64_t>()
                                                : std::min(slots, (slots + experts * (size - 1)) / size));
  const Tensor owners = at::searchsorted(tile_ends, tiles, false, /*right=*/true).clamp_max(experts - 1);
  const Tensor firsts = (starts - (tile_ends - counts) * size).take(owners) + tiles * size;
  const Tensor places = firsts.unsqueeze(1) + range(size);
  return {
      owners,
      order.take(places.clamp_max(slots - 1)).masked_fill(places >= ends.take(owners).unsqueeze(1), slots)};
}

// Torch cannot index every one-byte float type.
Tensor of_experts(const Tensor& stack, const Tensor& experts) {
  if (stack.element_size() != 1) return stack.index_select(0, experts);
  return stack.resolve_neg().view(at::kByte).index_select(0, experts).view(stack.scalar_type());
}

Tensor decode_experts(Call& call, const Tensor& experts, const Tensor& q, const Tensor& scale,
                      Stored::Groups groups, int64_t tile_rows) {
  Tensor global_scale, zero_point;
  if (groups.global_scale != nullptr) {
    global_scale = of_experts(groups.global_scale->expand({q.size(0), q.size(1), 1}), experts);
    groups.global_scale = &global_scale;
  }
  if (groups.zero_point != nullptr)
    groups.zero_point = &(zero_point = of_experts(*groups.zero_point, experts));
  const Tensor codes = of_experts(q, experts);
  const StackedWeights chosen(call, codes, of_experts(scale, experts), groups, tile_rows);
  const Tensor decoded = call.temporary(chosen.stored().shape(), at::kFloat);
  Job job = job_over(decoded);
  job.producer = producers::Decode{chosen.stored().rows(call)};
  job.sink = sinks::Store{as_rows(call, decoded, Access::kWrite)};
  call.run(job);
  return decoded;
}

void expert_linear_backward(Call& call, const Tensor& gradient, const Tensor& expert_indices, const Tensor& q,
                            const Tensor& scale, std::string_view format, std::optional<int64_t> group_size,
                            const Tensor* global_scale, int64_t tile_rows, const Tensor* zero_point) {
  check_dtype(call, "gradient", gradient.scalar_type(), kFloatTypes);
  check_integers(call, "expert_indices", expert_indices);
  if (expert_indices.dim() != 2 || q.dim() != 3)
    call.fail("expected expert_indices to be a matrix and q a stack, got shapes ", expert_indices.sym_sizes(),
              " and ", q.sym_sizes());
  check_shape(call, "gradient", gradient,
              {expert_indices.sym_size(0), expert_indices.sym_size(1), q.sym_size(1)});
  const Stored::Groups groups = {format, group_size, std::nullopt, global_scale, zero_point};
  const StackedWeights weights(call, q, scale, groups, tile_rows);
  const Tensor& to_x =
      call.result(with_last(gradient.sym_sizes(), weights.stored().shape().back()), at::kFloat);
  if (!call.start()) return;
  if (q.numel() == 0) return void(to_x.zero_());

  const at::NoTF32Guard in_this_thread;
  const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
  const int64_t slots = expert_indices.numel(), n = q.size(1), k = to_x.size(2);
  const SlotTiles tiles = sort_into_tiles(expert_indices, q.size(0));
  // The padding's products go to a spare row.
  const Tensor gradients = gradient.reshape({slots, n}), products = to_x.new_zeros({slots + 1, k});
  const int64_t at_once = std::max<int64_t>(kMostDecodedValues / (n * k), 1);
  for (int64_t first = 0; first < tiles.experts.size(0); first += at_once) {
    const Call::Scope frees_temporaries(call);
    const Tensor experts = tiles.experts.slice(0, first, first + at_once);
    const Tensor rows = tiles.slots.slice(0, first, first + at_once).flatten();
    const Tensor some = gradients.index_select(0, rows.clamp_max(slots - 1)).to(at::kFloat);
    const Tensor decoded = decode_experts(call, experts, q, scale, groups, tile_rows);
    products.index_copy_(0, rows, some.view({experts.size(0), -1, n}).bmm(decoded).view({-1, k}));
  }
  to_x.copy_(products.narrow(0, 0, slots).view(to_x.sizes()));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops_backward, library) {
  define(library,
         {"expert_linear",
          "Tensor gradient, Tensor expert_indices, Tensor q, Tensor scale, str format, int? group_size, "
          "Tensor? global_scale, int tile_rows, Tensor? zero_point",
          {"to_x"},
          boxed(expert_linear_backward),
          expert_linear_second_derivative,
          /*has_out_form=*/false});
}

}  // namespace quantops::binding
