#include <numeric>

#include "quantops/jobs.h"

namespace quantops {
namespace {

// Finds how many rows can become one: a number that divides every operand's runs of adjacent rows.
struct RunFinder {
  int64_t cols;
  int64_t run;

  template <int Strides>
  void require_stride(const StridedRows<Strides>& rows, int64_t stride) {
    if (rows.data == nullptr) return;
    if (rows.stride != stride) run = 1;
    if (!rows.is_dense()) run = std::gcd(run, rows.batches[0].rows);
  }

  void operator()(const Rows& rows, int bits) {
    if (rows.data != nullptr && cols * bits % 8 != 0) run = 1;
    require_stride(rows, cols * bits / 8);
  }

  void operator()(const Broadcast& operand) {
    require_stride(operand.rows, operand.is_per_column ? cols * bytes_of(operand.dtype) : 0);
  }

  void operator()(const ScaleView& scales, const Tiling& tiling) {
    const bool has_whole_groups = tiling.tile_rows == 1 && scales.groups * tiling.group_size(cols) == cols;
    if (!has_whole_groups || scales.packing != Packing::kStrided) run = 1;
    require_stride(scales.rows,
                   scales.groups == 1 ? scales.rows.stride : scales.groups * scales.group_stride);
  }

  void operator()(const GlobalScale& global_scale) { require_stride(global_scale.rows, 0); }
};

struct Merger {
  int64_t cols;
  int64_t run;

  template <int Strides>
  void merge(StridedRows<Strides>& rows) const {
    StridedRows<Strides> merged = {rows.data, rows.stride * run, {}};
    Batches* next = merged.batches;
    for (const Batches& batches : rows.batches) {
      if (batches.gap == 0) break;
      if (const int64_t left = batches.rows / run; left == 1)
        merged.stride += batches.gap;
      else
        *next++ = {batches.gap, left, Divider64(left)};
    }
    rows = merged;
  }

  void operator()(Rows& rows, int) const { merge(rows); }
  void operator()(Broadcast& operand) const { merge(operand.rows); }
  void operator()(GlobalScale& global_scale) const { merge(global_scale.rows); }

  void operator()(ScaleView& scales, Tiling& tiling) const {
    if (scales.groups == 1) scales.group_stride = scales.rows.stride;
    scales.groups *= run;
    merge(scales.rows);
    tiling = {1, 1, tiling.group_size(cols)};
  }
};

bool allows_merging(const Job& job) {
  const auto* sink = std::get_if<sinks::Quantize>(&job.sink);
  // A row that is shorter than a fixed group would leave groups of a size that the format does not have.
  if (sink != nullptr && !spec_of(sink->format).has_any_group_size && job.cols < sink->tiling.tile_cols)
    return false;
  return job.rows > 1 && job.cols > 0 && !job.mask.is_present() && !job.rope &&
         std::visit([](const auto& producer) { return producer.kIsElementwise; }, job.producer);
}

}  // namespace

void merge_rows(Job& job) {
  if (!allows_merging(job)) return;
  RunFinder finder = {job.cols, job.rows};
  job.operands(finder);
  if (finder.run == 1) return;
  job.operands(Merger{job.cols, finder.run});
  job.rows /= finder.run;
  job.cols *= finder.run;
}

}  // namespace quantops
