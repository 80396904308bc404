// Picks the loop for a job.
#include "cpu/loops/loops.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

constexpr int64_t kLongestBufferedGroup = 1 << 17;

void log(const char* loop, const auto& job, Runtime& runtime) {
  if (!runtime.is_logging) return;
  runtime.log(std::string(instruction_set()) + " loops: " + loop + " of " + std::to_string(job.rows) + " x " +
              std::to_string(job.cols) + " " + name_of(job.dtype));
}

void drain(const Job& job, const sinks::Store& sink, Runtime& runtime) {
  if (job.rope) {
    log("rotation", job, runtime);
    return store_rotated(job, *job.rope, sink, runtime);
  }
  const auto* transposed = std::get_if<producers::Transpose>(&job.producer);
  log(transposed ? "transposition" : "store", job, runtime);
  return transposed ? transpose(job, *transposed, sink, runtime) : store(job, sink, runtime);
}

void drain(const Job& job, const sinks::QuantizeStatic& sink, Runtime& runtime) {
  log("static scales", job, runtime);
  quantize_static(job, sink, runtime);
}

void drain(const Job& job, const sinks::Quantize& sink, Runtime& runtime) {
  for (int64_t piece = 0; piece < sink.padding.pieces(); ++piece) sink.padding.clear(piece);
  const auto* loaded = std::get_if<producers::Load>(&job.producer);
  const bool has_long_groups = loaded && !job.mask.is_present() && job.hadamard.size == 0 &&
                               sink.options.search == Search::kNone &&
                               sink.tiling.group_size(job.cols) > kLongestBufferedGroup;
  if (sink.tiling.tile_rows == 1 && !has_long_groups) {
    log("groups", job, runtime);
    return quantize_groups(job, sink, runtime);
  }
  log("tiles", job, runtime);
  quantize_tiles(job, std::get<producers::Load>(job.producer), sink, runtime);
}

}  // namespace

void run(Job& job, Runtime& runtime) {
  // Starting a row costs as much as a few hundred values do.
  if (job.cols < kBlock) merge_rows(job);
  std::visit([&](const auto& sink) { drain(job, sink, runtime); }, job.sink);
  if (job.twin != nullptr) QUANTOPS_ISA::run(*job.twin, runtime);
}

void differentiate(const BackwardPass& pass, Runtime& runtime) {
  std::visit(
      [&](const auto& each) {
        log("backward pass", each, runtime);
        backpropagate(each, runtime);
      },
      pass);
}

}  // namespace quantops::cpu::QUANTOPS_ISA
