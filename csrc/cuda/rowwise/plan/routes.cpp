// Which kernel shapes are tried for each sink, and in which order.
#include <algorithm>
#include <bit>

#include "cuda/rowwise/plan/planner.h"
#include "cuda/rowwise/plan/tuning.h"
#include "quantops/info.h"

namespace quantops::cuda {
namespace {

bool route(Planner& planner, const sinks::Store&) {
  if (const auto* transposed = std::get_if<producers::Transpose>(&planner.job.producer))
    return plan_transposition(planner, *transposed);
  if (planner.job.rope) return plan_heads(planner, *planner.job.rope);
  if (!planner.traits().has_row_statistics) return plan_chunks(planner, SinkKind::kStore);
  return plan_rows(planner, SinkKind::kStore, planner.job.cols) || plan_long_rows(planner);
}

bool route(Planner& planner, const sinks::QuantizeStatic& sink) {
  const bool is_per_column = sink.scale.is_per_column || sink.zero_point.is_per_column;
  const SinkId id = {is_per_column ? SinkKind::kStaticPerColumn : SinkKind::kStatic, sink.element};
  return planner.traits().has_row_statistics ? plan_rows(planner, id, planner.job.cols)
                                             : plan_chunks(planner, id);
}

bool has_default_options(const sinks::Quantize& sink) {
  const FormatSpec& format = spec_of(sink.format);
  const ScaleOptions& options = sink.options;
  return format.has_byte_scales() || format.has_value_typed_scales ||
         (options.qmax == format.qmax && !options.is_power_of_two && !options.clamps &&
          options.dtype == DType::kF32 && is_moderate(options.eps));
}

bool has_default_groups(const sinks::Quantize& sink) {
  return sink.tiling.tile_cols == spec_of(sink.format).group_size && has_default_options(sink);
}

bool route_segments(Planner& planner, const sinks::Quantize& sink, int64_t size) {
  return (has_default_options(sink) && plan_rows(planner, {SinkKind::kDefaultSegments, sink.format}, size)) ||
         plan_rows(planner, {SinkKind::kSegments, sink.format}, size);
}

bool route_groups(Planner& planner, const sinks::Quantize& sink) {
  const int64_t size = sink.tiling.group_size(planner.job.cols);
  // Groups of an odd number of four-bit codes share bytes.
  if (spec_of(sink.format).codes_per_byte() == 2 && spec_of(sink.format).has_codes && size % 2 != 0 &&
      size < planner.job.cols)
    return false;
  return (has_default_groups(sink) &&
          plan_chunks(planner, {SinkKind::kDefaultGroups, sink.format}, sink.tiling.tile_cols)) ||
         plan_chunks(planner, {SinkKind::kSmallGroups, sink.format}, size) ||
         route_segments(planner, sink, size);
}

// A block holds the whole row, and groups have to fall on its lanes.
bool route_groups_after_statistics(Planner& planner, const sinks::Quantize& sink) {
  const int64_t cols = planner.job.cols, size = sink.tiling.tile_cols;
  if (cols == 0) return false;
  if (has_default_groups(sink))
    return plan_rows(planner, {SinkKind::kDefaultGroups, sink.format}, cols, size);
  if (size >= cols) return route_segments(planner, sink, cols);
  return std::has_single_bit(static_cast<uint64_t>(size)) &&
         plan_rows(planner, {SinkKind::kSmallGroups, sink.format}, cols, size);
}

bool route_int4(Planner& planner, const sinks::Quantize& sink) {
  return (sink.options.search == Search::kNone && route_groups(planner, sink)) || plan_walks(planner, sink);
}

bool route(Planner& planner, const sinks::Quantize& sink) {
  if (sink.format == Format::kInt4) return route_int4(planner, sink);
  if (sink.options.search != Search::kNone) {
    const SinkKind kind =
        sink.importance.is_present() ? SinkKind::kWeightedGroups : SinkKind::kSearchedGroups;
    const SinkId id = {kind, sink.format};
    return planner.traits().has_row_statistics
               ? plan_rows(planner, id, planner.job.cols, sink.tiling.tile_cols)
               : plan_chunks(planner, id, sink.tiling.tile_cols);
  }
  const auto within_rows = planner.traits().has_row_statistics ? route_groups_after_statistics : route_groups;
  return (sink.tiling.tile_rows == 1 && within_rows(planner, sink)) || plan_tiles(planner, sink) ||
         plan_spans(planner, sink) || plan_thin_columns(planner, sink) || plan_columns(planner, sink);
}

bool route(const Job& job, Part part, GpuFacts gpu, Plan& plan) {
  Planner planner(job, part, gpu, plan);
  return std::visit([&](const auto& sink) { return route(planner, sink); }, job.sink);
}

int64_t scratch_stride(const Job& job) { return round_up(job.cols * bytes_of(job.dtype), 16); }

// A twin takes its own steps afterwards, through the same scratch.
bool route_in_parts(const Job& job, std::initializer_list<Part> parts, GpuFacts gpu, Plan& plan) {
  plan = {{}, at_least(job.rows, job.twin != nullptr ? job.twin->rows : 0) * scratch_stride(job)};
  const auto route_parts = [&](const Job& whole) {
    return std::ranges::all_of(parts, [&](Part part) {
      const bool has_no_work = whole.cols == 0 && part != Part::kSink;
      return has_no_work || route(part_of(whole, part, nullptr), part, gpu, plan);
    });
  };
  if (!route_parts(job)) return false;
  const size_t own_steps = plan.steps.size();
  if (job.twin != nullptr && !route_parts(*job.twin)) return false;
  for (size_t i = own_steps; i < plan.steps.size(); ++i) plan.steps[i].is_twin = true;
  return true;
}

}  // namespace

Job part_of(const Job& job, Part part, char* scratch) {
  const auto has = [&](Part stage) { return (static_cast<int>(part) & static_cast<int>(stage)) != 0; };
  const Rows values = {scratch, scratch_stride(job), {}};
  Job result = job;
  result.twin = nullptr;
  if (!has(Part::kProducer)) result.producer = producers::Load{values};
  if (!has(Part::kTransform)) result.rope.reset(), result.hadamard = {};
  if (!has(Part::kSink)) result.sink = sinks::Store{values};
  return result;
}

Plan make_plan(const Job& job, GpuFacts gpu) {
  Plan plan;
  using enum Part;
  if (!route(job, kWhole, gpu, plan) && !route_in_parts(job, {kBeforeSink, kSink}, gpu, plan) &&
      !route_in_parts(job, {kProducer, kAfterProducer}, gpu, plan) &&
      !route_in_parts(job, {kProducer, kTransform, kSink}, gpu, plan))
    throw std::logic_error("quantops: the catalog has no kernel for this call");
  // What follows the last step is someone else's kernel, which might read before it waits.
  plan.steps.back().shape.next_starts_early &= early_launch();
  plan.steps.front().shape.gains_by_early_edge = job.rows * job.cols <= tuning::kMostEarlyEdgeValues;
  return plan;
}

}  // namespace quantops::cuda
