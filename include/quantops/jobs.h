// The row-wise work that the binding hands to a back end: a producer's values, through a transform
// if there is one, into a sink.
//
// Each stage has parameters of its own type. Its `operands` shows `visit` every tensor that it addresses by
// row, with the bits that a column takes there; `bits` is those of the job's values. Checking alignment and
// merging rows need nothing more.
#pragma once

#include <optional>
#include <variant>

#include "quantops/activations.h"
#include "quantops/hadamard.h"
#include "quantops/quantized_rows.h"
#include "quantops/rope.h"

namespace quantops {

// With `kIsElementwise`, a value depends only on the same place in each operand, so rows can be merged.
namespace producers {

struct Load {
  static constexpr bool kIsElementwise = true;
  Rows x;

  void operands(int bits, auto& visit) { visit(x, bits); }
};

// Row r is row `indices[r]` of `x`, which has one stride. The job's mask skips indices outside it.
struct Gather {
  static constexpr bool kIsElementwise = false;
  Rows x;
  Integers indices;

  void operands(int bits, auto& visit) { visit(x, bits); }
};

// E4M3 codes, which stand for themselves, or with a global scale G for their values times 6 / G.
struct LoadE4M3 {
  static constexpr bool kIsElementwise = true;
  Rows x;
  GlobalScale global_scale;

  void operands(int, auto& visit) { visit(x, E4M3::kBits), visit(global_scale); }
};

QUANTOPS_INLINE float e4m3_factor(const GlobalScale& global_scale, int64_t row) {
  return global_scale.is_present() ? E2M1::kLargest / global_scale.at(row) : 1.0f;
}

// Copies a stack of matrices whose columns, not rows, are adjacent in memory. It is only ever stored.
struct Transpose {
  static constexpr bool kIsElementwise = false;
  Rows columns;  // those of each matrix in turn
  int64_t matrix_rows;

  void operands(int bits, auto& visit) { visit(columns, bits); }
};

struct Activate {
  static constexpr bool kIsElementwise = true;
  Rows x;
  Activation function;

  void operands(int bits, auto& visit) { visit(x, bits); }
};

// function(gate) * up. Each `up` value lies `up_offset` bytes after its gate in `x`, unless they are
// interleaved.
struct Gated {
  static constexpr bool kIsElementwise = false;
  Rows x;
  int64_t up_offset;
  Activation function;
  std::optional<float> limit;
  bool rounds_activation = false;  // to the job's 16-bit dtype, before the product

  void operands(int bits, auto& visit) {
    Rows up = x;
    up.data = reinterpret_cast<char*>(reinterpret_cast<intptr_t>(x.data) + up_offset);
    visit(x, bits), visit(up, bits);
  }
};

// residual + update * gate
struct GatedResidual {
  static constexpr bool kIsElementwise = true;
  Rows update, residual;
  Broadcast gate;

  void operands(int bits, auto& visit) { visit(update, bits), visit(residual, bits), visit(gate); }
};

// (n * (weight + weight_offset) + bias) * (1 + mod_scale) + mod_shift, in which absent operands drop out.
// `n` is the norm of `x`, or of residual + x * gate, which is also written to `sum`. Without a residual, all
// that can be multiplied by output_activation(output_gate).
struct Norm {
  static constexpr bool kIsElementwise = false;
  Rows x, residual, sum;
  DType sum_dtype = DType::kF32;  // and the residual's
  Broadcast gate, weight, bias, mod_scale, mod_shift;
  float eps = 0;
  float weight_offset = -0.0f;  // which changes no weight, not even -0
  bool centers = false;         // a layer norm, and not an RMS norm
  Activation output_activation = Silu::kId;
  Rows output_gate;

  bool adds() const { return sum.data != nullptr; }
  QUANTOPS_INLINE bool gates_output() const { return output_gate.data != nullptr; }
  // Whether it is an RMS norm with a weight, and at most an offset and an output gate besides.
  bool only_weighs() const {
    return weight.is_present() && !centers && !gate.is_present() && !bias.is_present() &&
           !mod_scale.is_present() && !mod_shift.is_present();
  }

  void operands(int bits, auto& visit) {
    visit(x, bits), visit(output_gate, bits);
    visit(residual, bits_of(sum_dtype)), visit(sum, bits_of(sum_dtype));
    for (Broadcast* operand : {&gate, &weight, &bias, &mod_scale, &mod_shift}) visit(*operand);
  }
};

struct Decode : QuantizedRows {
  static constexpr bool kIsElementwise = true;

  void operands(int, auto& visit) {
    visit(codes, bits_of(element)), visit(scales, tiling), visit(global_scale);
    if (zero_points.is_present()) visit(zero_points, tiling);
  }
};

// (codes - zero_point) * scale
struct DecodeStatic {
  static constexpr bool kIsElementwise = true;
  Rows codes;
  DType element;
  Broadcast scale, zero_point;

  void operands(int, auto& visit) { visit(codes, bits_of(element)), visit(scale), visit(zero_point); }
};

}  // namespace producers

namespace sinks {

struct Store {
  Rows output;

  void operands(int bits, auto& visit) { visit(output, bits); }
};

// Codes with scales measured from the values. A group may be empty, and then counts as zeros.
struct Quantize {
  Format format = Format::kFp8;
  ScaleOptions options;
  Tiling tiling;
  Rows codes;
  ScaleView scales, zero_points;
  ScalePadding padding;
  GlobalScale global_scale;
  Broadcast importance;  // for a search: absent, or a float32 for each column

  void operands(int, auto& visit) {
    visit(codes, bits_of(spec_of(format).element)), visit(scales, tiling), visit(global_scale);
    if (importance.is_present()) visit(importance);
    if (spec_of(format).has_zero_point) visit(zero_points, tiling);
  }
};

// Codes with a scale and a zero point that the caller gives.
struct QuantizeStatic {
  DType element;
  Rows codes;
  Broadcast scale, zero_point;
  float* scale_copy = nullptr;  // receives a scale that all rows share

  void operands(int, auto& visit) { visit(codes, bits_of(element)), visit(scale), visit(zero_point); }
};

}  // namespace sinks

using AnyProducer =
    std::variant<producers::Load, producers::Gather, producers::LoadE4M3, producers::Transpose,
                 producers::Activate, producers::Gated, producers::GatedResidual, producers::Norm,
                 producers::Decode, producers::DecodeStatic>;
using AnySink = std::variant<sinks::Store, sinks::Quantize, sinks::QuantizeStatic>;

// `rows` by `cols` values, which are rounded to `dtype` between the producer and the sink.
struct Job {
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t cols = 0;
  RowMask mask;
  AnyProducer producer;
  AnySink sink;
  std::optional<transforms::Rope> rope = {};
  transforms::Hadamard hadamard = {};
  // A job like this one over other rows, which one launch may serve too: the keys beside the queries.
  Job* twin = nullptr;

  void operands(auto&& visit) {
    const auto of_stage = [&](auto& stage) { stage.operands(bits_of(dtype), visit); };
    std::visit(of_stage, producer);
    if (rope) of_stage(*rope);
    std::visit(of_stage, sink);
  }
};

// Joins runs of rows into longer ones, where they are adjacent in every operand and no result would change.
void merge_rows(Job& job);

}  // namespace quantops
