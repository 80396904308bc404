// What the planning of each kernel shape works with.
#pragma once

#include <optional>

#include "cuda/rowwise/plan/plan.h"

namespace quantops::cuda {

struct Choice {
  int index;  // in the catalog
  Kernel kernel;
};

class Planner {
 public:
  Planner(const Job& job, Part part, GpuFacts gpu, Plan& plan);

  const Job& job;
  const int multiprocessors;

  // The job's producer in this shape and into this sink, whether or not there is such a kernel.
  Kernel kernel(Shape shape, SinkId sink) const;
  const ProducerTraits& traits() const { return kProducerTraits[static_cast<int>(producer_.kind)]; }

  // The most specialised such kernel that can take the job. Aligned ones need chunks to divide `group_size`.
  std::optional<Choice> find(Shape shape, SinkId sink, int64_t group_size = 0) const;
  static std::optional<Choice> look_up(Kernel kernel);
  // A kernel that serves every job alike, since it only reads scratch.
  static Choice helper(Shape shape, SinkId sink);

  // `is_early_start_faster` is about the kernel after this one.
  void add(Choice choice, int64_t blocks, int threads_x, int threads_y, const AnyGrid& grid,
           bool is_early_start_faster = true);
  // Returns the offset.
  int64_t reserve_scratch(int64_t bytes);
  // Returns the size of the whole grid.
  int64_t append_padding(PaddingBlocks& padding, int64_t blocks, int threads) const;

 private:
  Part part_;
  Plan& plan_;
  ProducerId producer_;
  bool is_dense_;
  int aligned_chunk_;  // the longest chunk that is aligned in every operand
};

// The slots of one row. The rest of the grid is left to the caller.
ChunkGrid grid_of_a_row(const Job& job, int chunk, int64_t group_size);

// Each of these adds a shape's steps to the plan, or returns false if it cannot take the job.
bool plan_chunks(Planner& planner, SinkId sink, int64_t group_size = 0);
bool plan_rows(Planner& planner, SinkId sink, int64_t segment_size, int64_t small_group_size = 0);
bool plan_live_chunks(Planner& planner, SinkId sink, int64_t group_size);
bool plan_live_rows(Planner& planner, SinkId sink);
bool plan_long_rows(Planner& planner);
bool plan_heads(Planner& planner, const transforms::Rope& rope);
bool plan_transposition(Planner& planner, const producers::Transpose& transposed);
bool plan_tiles(Planner& planner, const sinks::Quantize& sink);
bool plan_spans(Planner& planner, const sinks::Quantize& sink);
bool plan_walks(Planner& planner, const sinks::Quantize& sink);
bool plan_thin_columns(Planner& planner, const sinks::Quantize& sink);
bool plan_columns(Planner& planner, const sinks::Quantize& sink);

}  // namespace quantops::cuda
