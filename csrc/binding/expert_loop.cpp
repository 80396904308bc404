#include "binding/expert_loop.h"

#include <cstring>

#include "binding/operands.h"
#include "binding/slabs.h"

namespace quantops::binding {
namespace {

// Bounds the copies of x and of the output when most tokens choose one expert.
constexpr int64_t kMostSlotsAtOnce = 2048;

struct Slot {
  int64_t expert, row;

  auto operator<=>(const Slot&) const = default;
};

// The slots all have one expert.
void multiply_slots(Call& call, const GroupedGemm& grouped, std::span<const Slot> slots, ScalarType dtype,
                    const Tensor* bias) {
  const Call::Scope frees_temporaries(call);
  const Gemm& all = grouped.gemm;
  Gemm gemm = grouped.of_expert(slots[0].expert);
  gemm.m = std::ssize(slots);
  const Tensor x = call.temporary({gemm.m, gemm.k}, dtype), output = call.temporary({gemm.m, gemm.n}, dtype);
  gemm.x = DenseRows(as_rows(call, x, Access::kWrite));
  gemm.epilogue.output = DenseRows(as_rows(call, output, Access::kWrite));
  const auto row_of = [](const DenseRows& rows, int64_t row) { return rows.data + row * rows.stride; };

  for (int64_t i = 0; i < gemm.m; ++i)
    std::memcpy(row_of(gemm.x, i), row_of(all.x, slots[i].row / grouped.slots_per_row),
                gemm.k * x.element_size());
  if (!call.try_run(gemm)) {
    const Tensor its_bias = bias ? (*bias)[slots[0].expert] : Tensor();
    multiply_in_slabs(call, gemm, x, bias ? &its_bias : nullptr, output);
  }
  for (int64_t i = 0; i < gemm.m; ++i)
    std::memcpy(row_of(all.epilogue.output, slots[i].row), row_of(gemm.epilogue.output, i),
                gemm.n * x.element_size());
}

}  // namespace

void multiply_expert_by_expert(Call& call, const GroupedGemm& grouped, ScalarType dtype, const Tensor* bias) {
  const DenseRows& output = grouped.gemm.epilogue.output;
  std::vector<Slot> slots;
  for (int64_t row = 0; row < grouped.gemm.m; ++row) {
    if (const int64_t expert = grouped.expert_indices[row]; expert >= 0 && expert < grouped.experts)
      slots.push_back({expert, row});
    else
      std::memset(output.data + row * output.stride, 0, grouped.gemm.n * c10::elementSize(dtype));
  }
  std::sort(slots.begin(), slots.end());
  for (auto first = slots.begin(); first != slots.end();) {
    const auto end = std::find_if(first, first + std::min<int64_t>(kMostSlotsAtOnce, slots.end() - first),
                                  [&](const Slot& slot) { return slot.expert != first->expert; });
    multiply_slots(call, grouped, {first, end}, dtype, bias);
    first = end;
  }
}

}  // namespace quantops::binding
