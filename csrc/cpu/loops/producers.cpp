#include "cpu/loops/producers.h"

#include "cpu/loops/convert.h"
#include "cpu/loops/parallel.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

// The order of additions depends on `count` alone.
double sum_of_squares(const float* values, int64_t count) {
  constexpr int kLanes = 32;
  float lanes[kLanes] = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += values[i + lane] * values[i + lane];
  }
  for (int lane = 0; i + lane < count; ++lane) lanes[lane] += values[i + lane] * values[i + lane];
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

const char* row_of(Rows rows, int64_t row) { return rows.data + row * rows.stride; }

}  // namespace

RowProducer::RowProducer(const Source& source, int64_t row)
    : source_(source), row_(row), x_(row_of(source.x, row)) {
  if (needs_whole_rows(source)) start_norm();
}

void RowProducer::start_norm() {
  const bool adds = source_.producer == Producer::kAddRmsNorm;
  char* sum = source_.sum.data + row_ * source_.sum.stride;
  double total = 0;
  for_each_block({row_, 0, source_.cols}, [&](int64_t col, int64_t count) {
    float values[kBlock], residual[kBlock];
    widen(source_.dtype, x_, col, count, values);
    if (adds) {
      widen(source_.dtype, row_of(source_.second, row_), col, count, residual);
      for (int64_t i = 0; i < count; ++i) values[i] += residual[i];
      narrow(source_.dtype, values, count, sum, col);
      widen(source_.dtype, sum, col, count, values);
    }
    total += sum_of_squares(values, count);
  });
  if (adds) x_ = sum;
  inverse_rms_ =
      static_cast<float>(1 / __builtin_sqrt(total / static_cast<double>(source_.cols) + source_.eps));
}

template <class Function>
void RowProducer::gate(int64_t col, int64_t count, float* __restrict values) const {
  float up[kBlock];
  if constexpr (Function::kInterleaved) {
    float pairs[2 * kBlock];
    widen(source_.dtype, x_, 2 * col, 2 * count, pairs);
    for (int64_t i = 0; i < count; ++i) values[i] = pairs[2 * i], up[i] = pairs[2 * i + 1];
  } else {
    widen(source_.dtype, x_, col, count, values);
    widen(source_.dtype, x_, source_.cols + col, count, up);
  }
  if (const float limit = source_.limit; source_.has_limit) {
    for (int64_t i = 0; i < count; ++i) apply_limit(values[i], up[i], limit);
  }
  for (int64_t i = 0; i < count; ++i) values[i] = apply_gated<Function>(values[i], up[i]);
}

void RowProducer::add_gated(int64_t col, int64_t count, float* __restrict values) const {
  float other[kBlock];
  widen(source_.dtype, x_, col, count, values);
  widen(source_.factor, row_, col, count, other);
  for (int64_t i = 0; i < count; ++i) values[i] *= other[i];
  round_to(source_.factor.dtype, values, count);
  widen(source_.dtype, row_of(source_.second, row_), col, count, other);
  for (int64_t i = 0; i < count; ++i) values[i] += other[i];
}

void RowProducer::dequantize(int64_t col, int64_t count, float* __restrict values) const {
  const Tiling& tiling = source_.tiling;
  const int64_t band = tiling.tile_rows == 1 ? row_
                                             : row_ / tiling.batch_rows * tiling.bands_per_batch() +
                                                   row_ % tiling.batch_rows / tiling.tile_rows;
  const float global = source_.global_scale.at(row_);
  widen(source_.element, x_, col, count, values);
  int64_t i = 0;
  for (int64_t group = col / tiling.tile_cols; i < count; ++group) {
    // The spare nibble of an odd FP4 row can lie past the last group.
    const float scale = source_.scales.load(band, at_most(group, source_.scales.groups - 1), global);
    for (const int64_t end = at_most((group + 1) * tiling.tile_cols - col, count); i < end; ++i)
      values[i] *= scale;
  }
}

void RowProducer::produce(int64_t col, int64_t count, float* __restrict values) const {
  float other[kBlock];
  switch (source_.producer) {
    case Producer::kLoad:
      widen(source_.dtype, x_, col, count, values);
      if (source_.dtype == DType::kE4M3) {
        const float factor = e4m3_source_factor(source_.global_scale, row_);
        for (int64_t i = 0; i < count; ++i) values[i] *= factor;
      }
      return;
    case Producer::kActivation:
      widen(source_.dtype, x_, col, count, values);
      return select(Activations{}, source_.activation, [=]<class Function>(Function) {
        for (int64_t i = 0; i < count; ++i) values[i] = Function::apply(values[i]);
      });
    case Producer::kGated:
      return select(GatedActivations{}, source_.activation,
                    [&]<class Function>(Function) { gate<Function>(col, count, values); });
    case Producer::kGatedResidual:
      return add_gated(col, count, values);
    case Producer::kRmsNorm:
    case Producer::kAddRmsNorm:
      widen(source_.dtype, x_, col, count, values);
      widen(source_.factor, row_, col, count, other);
      for (int64_t i = 0; i < count; ++i) values[i] = values[i] * inverse_rms_ * other[i];
      return;
    case Producer::kDequantize:
      return dequantize(col, count, values);
    case Producer::kDequantizeStatic:
      widen(source_.element, x_, col, count, values);
      if (source_.offset.is_present()) {
        widen(source_.offset, row_, col, count, other);
        for (int64_t i = 0; i < count; ++i) values[i] -= other[i];
      }
      widen(source_.factor, row_, col, count, other);
      for (int64_t i = 0; i < count; ++i) values[i] *= other[i];
      return;
  }
}

void RowProducer::produce_rounded(int64_t col, int64_t count, float* values) const {
  produce(col, count, values);
  if (source_.producer != Producer::kLoad) round_to(source_.dtype, values, count);
}

}  // namespace quantops::cpu::QUANTOPS_ISA
