// What names a kernel: a shape, and one of each stage. The planner and the kernels both work from this.
#pragma once

#include "cuda/runtime/launch_shape.h"
#include "quantops/activations.h"
#include "quantops/formats.h"

namespace quantops::cuda {

// How threads are laid over the values. Each file of kernels/ describes its own. Those from kTiles to
// kTranspose take only a load.
enum class Shape : uint8_t {
  kChunks,
  kStackedChunks,
  kTinyChunks,
  kNarrowRows,
  kSpreadRows,
  kFullRows,
  kLongRows,
  kSquareLongRows,
  kAddLongRowSquares,
  kLiveChunks,
  kLiveRows,
  kHeads,
  kPairs,
  kTiles,
  kMeasureSpans,
  kSpans,
  kWalks,
  kMeasureColumns,
  kMergeColumns,
  kColumns,
  kMeasureThinColumns,
  kThinColumns,
  kTranspose,
};

// What a kernel's row map can address, from the fastest on.
enum class Addressing : uint8_t {
  kDense,      // one stride; every chunk is aligned, and whole or empty
  kStrided,    // the same with up to three strides
  kUnaligned,  // one stride, with any address and width
  kAnyRows,    // the same with up to three strides
};

constexpr bool needs_alignment(Addressing map) {
  return map == Addressing::kDense || map == Addressing::kStrided;
}
constexpr bool needs_one_stride(Addressing map) {
  return map == Addressing::kDense || map == Addressing::kUnaligned;
}

enum class ProducerKind : uint8_t {
  kLoad,
  kGather,
  kLoadE4M3,
  kActivate,
  kGated,
  kGatedResidual,
  kNorm,
  kAddNorm,
  kAddFloat32Norm,  // a float32 residual beside 16-bit values
  kDecode,
  kDecodeRagged,  // a chunk can lie in several groups
  kDecodeStatic,
};

// The option of the norms that are compiled for an RMS norm's weight, alone or with an offset or an output
// gate, or for a layer norm's modulation.
enum class NormTerms : uint8_t { kWeight, kOffsetWeight, kModulation, kOutputGate };

enum class TransformKind : uint8_t { kNone, kRope, kHadamard };

enum class SinkKind : uint8_t {
  kStore,
  kDefaultGroups,    // the format's default group size and options, known when compiling
  kSearchedGroups,   // the same size, under a rule that tries several scales
  kWeightedGroups,   // the same, with a weight for each value's error
  kSmallGroups,      // groups of any size whose threads fit a warp
  kSegments,         // the shape finds the range
  kDefaultSegments,  // the same under the format's default options
  kStatic,
  kStaticPerColumn,
  kRanges,  // a first pass, which leaves ranges in scratch
};

// A kind, and the enumerator that it is compiled for: an activation, an element, a gate's or a table's dtype,
// a norm's terms, a format, or whether ranges serve a zero point. A producer with no option
// has none to know, or reads it at run time.
template <class Kind>
struct StageId {
  static constexpr uint8_t kNoOption = 0xFF;
  Kind kind = {};
  uint8_t option = kNoOption;

  constexpr StageId() = default;
  constexpr StageId(Kind of) : kind(of) {}
  constexpr StageId(Kind of, auto with) : kind(of), option(static_cast<uint8_t>(with)) {}
  constexpr bool has_option() const { return option != kNoOption; }
  constexpr bool operator==(const StageId&) const = default;
};

using ProducerId = StageId<ProducerKind>;
using TransformId = StageId<TransformKind>;
using SinkId = StageId<SinkKind>;

// A gated producer's option also says whether it rounds the activation before the product.
inline constexpr uint8_t kRoundsActivation = 0x40;

constexpr ProducerId gated_by(Activation function, bool rounds) {
  return {ProducerKind::kGated, static_cast<uint8_t>(function) | (rounds ? kRoundsActivation : 0)};
}
constexpr bool rounds_activation(ProducerId id) { return (id.option & kRoundsActivation) != 0; }
constexpr Activation activation_of(ProducerId id) {
  return static_cast<Activation>(id.option & ~kRoundsActivation);
}

// Which of a producer's chunk and row kernels take a mask. Those for live rows always do.
enum class Masking : uint8_t {
  kNone,
  kForAnyRows,
  kAll,
  kAllInSteps,  // see Kernel::has_steps
};

// What a producer declares of itself. Threads and registers were chosen as those of tuning.h were.
struct ProducerTraits {
  const char* name;
  int inputs = 1;  // values read for each one made
  Masking masking = Masking::kNone;
  bool has_row_statistics = false;
  int fixed_chunk = 0;         // values in a chunk, where the dtype does not decide
  int fixed_stored_chunk = 0;  // the same when they are stored
  // Threads in a block of a large chunk grid: into groups, and into default groups with float scales.
  int group_threads = 256;
  int float_group_threads = group_threads;
  // Register limits of chunk kernels. 0 leaves the choice to the compiler.
  int store_registers = 0;
  int unaligned_store_registers = 0;
  int unaligned_group_registers = 0;
  // Whether a grid of about one wave is faster if the next kernel does not start early.
  bool holds_back_next_kernel = false;
};

// In the order of ProducerKind.
inline constexpr ProducerTraits kProducerTraits[] = {
    // Plain FP8 and INT8 in groups of 128 are fastest with about 40 warps on a multiprocessor: three such
    // blocks, at the 33 to 48 registers that a test holds the kernel to.
    {.name = "load", .masking = Masking::kForAnyRows, .float_group_threads = 416},
    {.name = "gather", .masking = Masking::kAll},
    {.name = "load E4M3", .fixed_chunk = 16},
    {.name = "activate", .masking = Masking::kForAnyRows},
    // Gated activations decode faster with six blocks on a multiprocessor than with eight. Their 128 threads
    // were measured on an H200. Left to itself, the compiler gives unaligned kernels with two inputs a few
    // registers too many for full occupancy, or with groups so few that they spill.
    {.name = "gated",
     .inputs = 2,
     .masking = Masking::kAllInSteps,
     .group_threads = 128,
     .store_registers = 40,
     .unaligned_store_registers = 32,
     .unaligned_group_registers = 64},
    {.name = "gated residual", .inputs = 2, .unaligned_store_registers = 32, .holds_back_next_kernel = true},
    {.name = "norm", .has_row_statistics = true, .fixed_stored_chunk = 8},
    {.name = "add and norm", .inputs = 2, .has_row_statistics = true, .fixed_stored_chunk = 8},
    {.name = "add float32 and norm", .inputs = 2, .has_row_statistics = true, .fixed_stored_chunk = 8},
    {.name = "decode"},
    {.name = "decode ragged groups"},
    {.name = "decode static"},
};

struct Kernel {
  Shape shape = {};
  Addressing addressing = {};
  DType dtype = {};
  ProducerId producer;
  SinkId sink;
  TransformId transform = {};

  constexpr bool operator==(const Kernel&) const = default;

  constexpr const ProducerTraits& traits() const { return kProducerTraits[static_cast<int>(producer.kind)]; }
  constexpr bool is_aligned() const { return needs_alignment(addressing); }

  constexpr bool has_terms(NormTerms terms) const {
    return traits().has_row_statistics && producer.option == static_cast<uint8_t>(terms);
  }

  constexpr bool has_segments() const {
    return sink.kind == SinkKind::kSegments || sink.kind == SinkKind::kDefaultSegments;
  }
  constexpr bool knows_group_size() const {
    return sink.kind == SinkKind::kDefaultGroups || sink.kind == SinkKind::kSearchedGroups ||
           sink.kind == SinkKind::kWeightedGroups;
  }

  constexpr bool has_groups() const {
    return knows_group_size() || sink.kind == SinkKind::kSmallGroups || has_segments();
  }
  constexpr const FormatSpec& format() const { return spec_of(static_cast<Format>(sink.option)); }

  constexpr bool takes_live_rows() const { return shape == Shape::kLiveChunks || shape == Shape::kLiveRows; }

  constexpr bool skips_rows() const {
    using enum Shape;
    if (takes_live_rows() || shape == kMeasureSpans || shape == kSpans || shape == kWalks) return true;
    if (shape != kChunks && shape != kTinyChunks && shape != kSpreadRows && shape != kFullRows) return false;
    if (has_groups() && !format().has_codes) return true;
    return traits().masking == Masking::kForAnyRows
               ? addressing == Addressing::kAnyRows && sink.kind != SinkKind::kStaticPerColumn
               : traits().masking != Masking::kNone;
  }

  // The adjacent values that a thread holds: 16 bytes for each store, or 32 bytes of each input.
  constexpr int chunk() const {
    switch (shape) {
      case Shape::kTinyChunks:
        return 4;
      case Shape::kWalks:
      case Shape::kMeasureColumns:
      case Shape::kColumns:
        return 8;
      case Shape::kMeasureThinColumns:
      case Shape::kThinColumns:
        return 1;
      case Shape::kTranspose:
        return bits_of(dtype) == 32 ? 4 : 8;
      default:
        break;
    }
    if (traits().fixed_chunk != 0) return traits().fixed_chunk;
    if (sink.kind == SinkKind::kStaticPerColumn) return 8;
    if (sink.kind != SinkKind::kStore) return 256 / bits_of(dtype);
    const bool reads_nibbles =
        (producer.kind == ProducerKind::kDecode || producer.kind == ProducerKind::kDecodeRagged) &&
        bits_of(static_cast<DType>(producer.option)) == 4;
    return reads_nibbles ? 8 : at_least(traits().fixed_stored_chunk, 128 / bits_of(dtype));
  }

  // For the shapes that hold a whole row or tile in registers.
  constexpr int chunks_per_thread() const {
    if (shape == Shape::kTiles) return bits_of(dtype) == 16 ? 2 : 4;
    if (shape == Shape::kFullRows) return (bits_of(dtype) == 16 ? 32 : 24) / chunk();
    return 256 / bits_of(dtype) / chunk();
  }

  // With rows to skip, a thread of a chunk kernel takes several chunks, so that fewer blocks start only to
  // end. The loop costs registers, so only the kernels that serve expert buffers have one.
  constexpr bool has_steps() const {
    return shape == Shape::kChunks && is_aligned() && traits().masking == Masking::kAllInSteps &&
           sink.kind != SinkKind::kSmallGroups && transform.kind == TransformKind::kNone;
  }

  // The kernels for live rows are one wave of blocks, so the planner has to know how many fit.
  constexpr int live_registers() const {
    if (traits().inputs == 1 || producer.has_option() || sink.kind == SinkKind::kStore) return 48;
    return shape == Shape::kLiveRows ? 64 : 80;
  }

  constexpr int chunk_registers() const {
    const bool stores = sink.kind == SinkKind::kStore;
    if (is_aligned()) return stores ? traits().store_registers : 0;
    if (bits_of(dtype) == 32) return 64;  // with fewer, their wide inputs spill
    return stores ? traits().unaligned_store_registers : traits().unaligned_group_registers;
  }
};

}  // namespace quantops::cuda
