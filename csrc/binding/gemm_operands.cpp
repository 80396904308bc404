#include "binding/gemm_operands.h"

#include "binding/checks.h"

namespace quantops::binding {
namespace {

// True only where it is known, so that a symbolic size is not specialised by the question.
bool has_one_for_each_expert(const Tensor& scale) {
  return std::ranges::all_of(scale.sym_sizes().slice(1),
                             [](const SymInt& size) { return TORCH_STATICALLY_KNOWN_TRUE(size.sym_eq(1)); });
}

// Leaves `rows` with the first `count`, and returns the distance to the next expert's.
template <int Strides>
int64_t keep_first_expert(StridedRows<Strides>& rows, int64_t count) {
  const int64_t distance = count * rows.stride + rows.batches[0].gap;
  rows.batches[0] = {};
  return distance;
}

}  // namespace

void check_columns(const Call& call, const Tensor& x, const Tensor& q, const FormatSpec& format) {
  const SymInt columns = q.sym_size(-1) * format.codes_per_byte();
  if (!holds(x.sym_size(-1).sym_eq(columns)))
    call.fail("expected q to hold the ", x.sym_size(-1), " columns of x, got ", columns, " in shape ",
              q.sym_sizes());
}

Stored checked_weights(const Call& call, const Tensor& q, const Tensor& scale, const Stored::Groups& groups,
                       int64_t tile_rows) {
  if (checked_size(call, "tile_rows", tile_rows) == 1) return Stored(call, q, scale, groups);
  const FormatSpec& format = checked_format(call, groups.format);
  if (format.id != Format::kFp8)
    call.fail("expected tile_rows to be 1 for format '", format.name, "', got ", tile_rows);
  check_global_scale(call, format, groups.global_scale, q.sym_sizes());
  check_zero_point(call, format, groups.zero_point, scale);
  return Stored(call, q, scale, tile_rows, checked_group_size(call, format, groups.size));
}

DenseRows as_tokens(Call& call, const Tensor& x) {
  const Rows rows = as_rows(call, x, Access::kRead);
  const bool is_aligned = (reinterpret_cast<int64_t>(rows.data) | rows.stride) % 16 == 0;
  if (rows.is_dense() && (is_aligned || x.is_cpu() || x.size(-1) % 8 != 0)) return DenseRows(rows);
  if (call.is_logging) call.log("copy: x is made contiguous and aligned");
  return DenseRows(as_rows(call, call.keep(x.clone(at::MemoryFormat::Contiguous)), Access::kRead));
}

StackedWeights::StackedWeights(const Call& call, const Tensor& q, const Tensor& scale, Stored::Groups groups,
                               int64_t tile_rows)
    : q_(q), scale_(scale) {
  const FormatSpec& format = checked_format(call, groups.format);
  const Shape columns = with_last(q.sym_sizes(), 1);
  if (groups.global_scale != nullptr && format.has_global_scale)
    check_broadcasts(call, "global_scale", *groups.global_scale, columns);

  const bool is_stack =
      scale.dim() >= 1 && scale.dim() <= 3 && holds(scale.sym_size(0).sym_eq(q.sym_size(0)));
  const bool is_single = is_stack && tile_rows == 1 && format.has_any_group_size &&
                         scale.element_size() > 1 && has_one_for_each_expert(scale);
  if (!is_stack || (scale.dim() == 1 && !is_single))
    call.fail("expected scale to be a stack for ", q.sym_size(0), " experts, got shape ", scale.sym_sizes());
  if (is_single) {
    checked_group_size(call, format, groups.size);
    check_zero_point(call, format, groups.zero_point, scale);
    const auto for_each_row = [&](const Tensor& single) {
      return single.view_symint({q.sym_size(0), 1, 1}).expand_symint(columns);
    };
    scale_ = for_each_row(scale);
    if (groups.zero_point != nullptr) groups.zero_point = &(zero_point_ = for_each_row(*groups.zero_point));
    groups.size = -1;
  }
  stored_.emplace(checked_weights(call, q, scale_, groups, tile_rows));
}

void StackedWeights::describe(Call& call, GroupedGemm& grouped) const {
  QuantizedRows& weights = grouped.gemm.weights = stored_->rows(call);
  const int64_t n = q_.size(1);
  grouped.strides.codes = keep_first_expert(weights.codes, n);
  grouped.strides.scales =
      keep_first_expert(weights.scales.rows, quantops::ceil_div(n, weights.tiling.tile_rows));
  grouped.strides.zero_points = keep_first_expert(weights.zero_points.rows, n);
  grouped.strides.global_scale = keep_first_expert(weights.global_scale.rows, n);
}

}  // namespace quantops::binding
