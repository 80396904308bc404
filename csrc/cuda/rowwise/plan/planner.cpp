// Matches a job against the catalog.
#include "cuda/rowwise/plan/planner.h"

#include <climits>
#include <string_view>
#include <unordered_map>

#include "cuda/rowwise/plan/catalog.h"

namespace quantops::cuda {
namespace {

// What ModulatedNorm takes.
bool only_modulates(const producers::Norm& norm, const Job& job) {
  const auto fits = [&, first = norm.mod_scale.rows](const Broadcast& operand) {
    const SideRows& rows = operand.rows;
    return operand.is_per_column && operand.dtype == job.dtype && rows.stride == first.stride &&
           rows.batches[0].gap == first.batches[0].gap && rows.batches[0].rows == first.batches[0].rows;
  };
  return job.rows <= INT32_MAX && norm.centers && !norm.weight.is_present() && !norm.bias.is_present() &&
         fits(norm.mod_scale) && fits(norm.mod_shift) && (!norm.adds() || fits(norm.gate));
}

struct ProducerIdOf {
  using enum ProducerKind;
  const Job& job;

  ProducerId operator()(const producers::Load&) const { return kLoad; }
  ProducerId operator()(const producers::Gather&) const { return kGather; }
  ProducerId operator()(const producers::LoadE4M3&) const { return kLoadE4M3; }
  ProducerId operator()(const producers::Transpose&) const { return kLoad; }
  ProducerId operator()(const producers::Activate& each) const { return {kActivate, each.function}; }
  ProducerId operator()(const producers::Gated& each) const {
    return gated_by(each.function, each.rounds_activation);
  }
  ProducerId operator()(const producers::GatedResidual& each) const {
    return {kGatedResidual, each.gate.dtype};
  }
  ProducerId operator()(const producers::DecodeStatic& each) const { return {kDecodeStatic, each.element}; }

  ProducerId operator()(const producers::Norm& each) const {
    if (each.adds() && each.sum_dtype != job.dtype) return kAddFloat32Norm;
    const ProducerKind kind = each.adds() ? kAddNorm : kNorm;
    if (each.gates_output())
      return each.only_weighs() && each.weight_offset == 0 ? ProducerId(kind, NormTerms::kOutputGate) : kind;
    if (only_modulates(each, job)) return {kind, NormTerms::kModulation};
    if (!each.only_weighs()) return kind;
    return {kind, each.weight_offset == 0 ? NormTerms::kWeight : NormTerms::kOffsetWeight};
  }

  ProducerId operator()(const producers::Decode& each) const {
    const Kernel whole = {Shape::kChunks, {}, job.dtype, {kDecode, each.element}, SinkKind::kStore};
    const bool is_ragged = each.tiling.tile_cols % whole.chunk() != 0 && each.tiling.tile_cols < job.cols;
    return {is_ragged ? kDecodeRagged : kDecode, each.element};
  }
};

struct Alignment {
  bool is_dense = true;
  int chunk = INT_MAX;

  template <int Strides>
  void limit_to(const StridedRows<Strides>& rows, int bits) {
    auto addresses = reinterpret_cast<int64_t>(rows.data) | rows.stride;
    for (const Batches& batches : rows.batches) addresses |= batches.gap;
    // No access is wider than 16 bytes, so none needs more alignment.
    if (addresses % 16 != 0) chunk = at_most(chunk, static_cast<int>(addresses & -addresses) * 8 / bits);
  }

  void operator()(const Rows& rows, int bits) { limit_to(rows, bits), is_dense &= rows.is_dense(); }
  void operator()(const Broadcast& operand) {
    if (operand.is_per_column) limit_to(operand.rows, bits_of(operand.dtype));
  }
  // Scales are read and written one at a time.
  void operator()(const ScaleView&, const Tiling&) {}
  void operator()(const GlobalScale&) {}
};

Alignment alignment_of(const Job& job) {
  Alignment alignment;
  const_cast<Job&>(job).operands(alignment);  // this visitor only reads
  if (job.twin != nullptr) job.twin->operands(alignment);
  return alignment;
}

struct HashOfBytes {
  static_assert(std::has_unique_object_representations_v<Kernel>);

  size_t operator()(const Kernel& kernel) const {
    return std::hash<std::string_view>{}({reinterpret_cast<const char*>(&kernel), sizeof kernel});
  }
};

}  // namespace

void prepare(Job& job) {
  // One long row has no ragged ends. Rows with groups are left as they are, unless that takes more strides.
  const bool has_groups = std::holds_alternative<sinks::Quantize>(job.sink) ||
                          std::holds_alternative<producers::Decode>(job.producer);
  if (!has_groups || !alignment_of(job).is_dense) merge_rows(job);
}

std::optional<Choice> Planner::look_up(Kernel kernel) {
  static const auto indices = [] {
    std::unordered_map<Kernel, int, HashOfBytes> of_kernels;
    for (int index = 0; index < kCatalog.size(); ++index) of_kernels.emplace(kCatalog[index], index);
    return of_kernels;
  }();
  const auto found = indices.find(kernel);
  if (found == indices.end()) return std::nullopt;
  return Choice{found->second, kernel};
}

Planner::Planner(const Job& to_plan, Part part, GpuFacts gpu, Plan& plan)
    : job(to_plan),
      multiprocessors(gpu.multiprocessors),
      part_(part),
      plan_(plan),
      producer_(std::visit(ProducerIdOf{job}, job.producer)) {
  const Alignment alignment = alignment_of(job);
  is_dense_ = alignment.is_dense;
  // Aligned kernels number their rows in 32 bits.
  const int64_t rows = job.rows + (job.twin != nullptr ? job.twin->rows : 0);
  aligned_chunk_ = rows <= UINT32_MAX && job.cols > 0 ? alignment.chunk : 0;
}

Kernel Planner::kernel(Shape shape, SinkId sink) const {
  Kernel wanted = {shape, Addressing::kDense, job.dtype, producer_, sink};
  if (job.rope)
    wanted.transform = shape == Shape::kHeads ? TransformId(TransformKind::kRope, job.rope->cos.dtype)
                                              : TransformKind::kRope;
  // A search takes long enough for one kernel to serve it with and without the transform.
  if (job.hadamard.size != 0 || sink.kind == SinkKind::kSearchedGroups)
    wanted.transform = TransformKind::kHadamard;
  return wanted;
}

std::optional<Choice> Planner::find(Shape shape, SinkId sink, int64_t group_size) const {
  Kernel wanted = kernel(shape, sink);
  const int chunk = wanted.chunk();  // a power of two
  // Aligned chunk kernels that know their group size have no code for a short last group.
  const bool has_short_group =
      wanted.knows_group_size() && !wanted.traits().has_row_statistics && job.cols % group_size != 0;
  const bool is_aligned =
      chunk <= aligned_chunk_ && ((job.cols | group_size) & (chunk - 1)) == 0 && !has_short_group;
  using enum Addressing;
  for (const Addressing addressing : {kDense, kStrided, kUnaligned, kAnyRows}) {
    if ((needs_alignment(addressing) && !is_aligned) || (needs_one_stride(addressing) && !is_dense_))
      continue;
    wanted.addressing = addressing;
    if (job.mask.is_present() && !wanted.skips_rows()) continue;
    for (const ProducerId producer : {producer_, ProducerId(producer_.kind)}) {
      wanted.producer = producer;
      if (const auto choice = look_up(wanted)) return choice;
    }
  }
  return std::nullopt;
}

Choice Planner::helper(Shape shape, SinkId sink) {
  return look_up({shape, Addressing::kAnyRows, DType::kF32, ProducerKind::kLoad, sink}).value();
}

void Planner::add(Choice choice, int64_t blocks, int threads_x, int threads_y, const AnyGrid& grid,
                  bool is_early_start_faster) {
  if (blocks > INT_MAX)
    throw std::runtime_error("expected under 2^31 thread blocks, got " + std::to_string(blocks));
  plan_.steps.push_back(
      {choice.index, part_, false, {blocks, threads_x, threads_y, 0, is_early_start_faster}, grid});
}

int64_t Planner::reserve_scratch(int64_t bytes) {
  const int64_t offset = round_up(plan_.scratch_bytes, 16);
  plan_.scratch_bytes = offset + bytes;
  return offset;
}

int64_t Planner::append_padding(PaddingBlocks& padding, int64_t blocks, int threads) const {
  if (const auto* sink = std::get_if<sinks::QuantizeStatic>(&job.sink);
      sink != nullptr && sink->scale_copy != nullptr) {
    padding.first_block = static_cast<uint32_t>(blocks);
    return blocks + 1;
  }
  if (const auto* sink = std::get_if<sinks::Quantize>(&job.sink))
    padding = {static_cast<uint32_t>(blocks), sink->padding};
  return blocks + ceil_div(padding.padding.pieces(), threads);
}

}  // namespace quantops::cuda
