#include "cpu/loops/producers.h"

#include "cpu/loops/convert.h"
#include "cpu/loops/parallel.h"
#include "cpu/loops/vectors.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

// The order of additions depends on `count` alone, and not on the instruction set.
template <class Type>
double sum_of_squares(Stream<Type> stream, int64_t count) {
  constexpr int kSums = 32, kVectors = kSums / kLanes;
  Floats vectors[kVectors] = {};
  const auto add = [&](int64_t first, int64_t i, auto lanes) {
    const Floats values = stream.read(first + i, lanes);
    vectors[i / kLanes] += values * values;
  };
  int64_t first = 0;
  for (; first + kSums <= count; first += kSums) {
    for (int i = 0; i < kSums; i += kLanes) add(first, i, kWhole);
  }
  for_each_vector(count - first, [&](int64_t i, auto lanes) { add(first, i, lanes); });
  float sums[kSums];
  std::memcpy(sums, vectors, sizeof sums);
#pragma GCC unroll 8
  for (int half = kSums / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return sums[0];
}

char* row_of(Rows rows, int64_t row) { return rows.data + row * rows.stride; }

}  // namespace

RowProducer::RowProducer(const Source& source, int64_t row)
    : source_(source), row_(row), x_(row_of(source.x, row)) {
  if (needs_whole_rows(source))
    select(FloatTypes{}, source.dtype, [&]<class Type>(Type) { start_norm<Type>(); });
}

template <class Type>
void RowProducer::start_norm() {
  const bool adds = source_.producer == Producer::kAddRmsNorm;
  char* normalized = adds ? row_of(source_.sum, row_) : x_;
  double total = 0;
  for_each_block({row_, 0, source_.cols}, [&](int64_t col, int64_t count) {
    const Stream<Type> sum(normalized, col);
    if (adds) {
      const Stream<Type> x(x_, col), residual(row_of(source_.second, row_), col);
      for_each_vector(count, [=](int64_t i, auto lanes) {
        sum.write(i, lanes, x.read(i, lanes) + residual.read(i, lanes));
      });
    }
    total += sum_of_squares(sum, count);
  });
  x_ = normalized;
  inverse_rms_ =
      static_cast<float>(1 / __builtin_sqrt(total / static_cast<double>(source_.cols) + source_.eps));
}

template <class Type, class Body>
void RowProducer::with_factor(int64_t col, int64_t count, Body body) const {
  const Broadcast& factor = source_.factor;
  if (factor.is_per_column && factor.dtype == Type::kId) return body(Stream<Type>(factor.rows.at(row_), col));
  Block widened;
  widen(factor, row_, col, count, widened);
  body(Stream<F32>(reinterpret_cast<char*>(widened), 0));
}

template <class Type, class Function, class Sink>
void RowProducer::gate(int64_t col, int64_t count, Sink sink) const {
  const auto run = [&](auto gates, auto ups) {
    const auto plain = [=](int64_t i, auto lanes) {
      const Floats gate = gates.read(i, lanes), up = ups.read(i, lanes);
      return from_lanes<Floats>([&](int lane) { return apply_gated<Function>(gate[lane], up[lane]); });
    };
    if (!source_.has_limit) return map_vectors(count, plain, sink);
    for_each_vector(count, [=, limit = source_.limit](int64_t i, auto lanes) {
      const Floats gate = gates.read(i, lanes), up = ups.read(i, lanes);
      sink(i, lanes, from_lanes<Floats>([&](int lane) {
             float limited_gate = gate[lane], limited_up = up[lane];
             apply_limit(limited_gate, limited_up, limit);
             return apply_gated<Function>(limited_gate, limited_up);
           }));
    });
  };
  if constexpr (Function::kInterleaved) {
    alignas(Block) float pairs[2 * kBlock];
    Block gates, ups;
    widen(Type::kId, x_, 2 * col, 2 * count, pairs);
    for (int64_t i = 0; i < count; ++i) gates[i] = pairs[2 * i], ups[i] = pairs[2 * i + 1];
    run(Stream<F32>(reinterpret_cast<char*>(gates), 0), Stream<F32>(reinterpret_cast<char*>(ups), 0));
  } else {
    run(Stream<Type>(x_, col), Stream<Type>(x_, source_.cols + col));
  }
}

template <class Type, class Sink>
void RowProducer::add_gated(int64_t col, int64_t count, Sink sink) const {
  const Stream<Type> update(x_, col), residual(row_of(source_.second, row_), col);
  const bool rounds = source_.factor.dtype == Type::kId;
  with_factor<Type>(col, count, [&](auto gate) {
    for_each_vector(count, [=](int64_t i, auto lanes) {
      const Floats product = update.read(i, lanes) * gate.read(i, lanes);
      sink(i, lanes, (rounds ? round_to<Type>(product) : product) + residual.read(i, lanes));
    });
  });
}

void RowProducer::dequantize(int64_t col, int64_t count, float* __restrict values) const {
  const Tiling& tiling = source_.tiling;
  const int64_t band = tiling.tile_rows == 1 ? row_
                                             : row_ / tiling.batch_rows * tiling.bands_per_batch() +
                                                   row_ % tiling.batch_rows / tiling.tile_rows;
  const ScaleView& scales = source_.scales;
  const float global = source_.global_scale.at(row_);
  widen(source_.element, x_, col, count, values);
  int64_t i = 0;
  for (int64_t group = col / tiling.tile_cols; i < count; ++group) {
    // The spare nibble of an odd FP4 row can lie past the last group.
    const float scale = scales.load(scales.at(band, at_most(group, scales.groups - 1)), global);
    for (const int64_t end = at_most((group + 1) * tiling.tile_cols - col, count); i < end; ++i)
      values[i] *= scale;
  }
}

void RowProducer::dequantize_static(int64_t col, int64_t count, float* __restrict values) const {
  Block other;
  widen(source_.element, x_, col, count, values);
  if (source_.offset.is_present()) {
    widen(source_.offset, row_, col, count, other);
    for (int64_t i = 0; i < count; ++i) values[i] -= other[i];
  }
  widen(source_.factor, row_, col, count, other);
  for (int64_t i = 0; i < count; ++i) values[i] *= other[i];
}

template <class Type, class Sink>
void RowProducer::compute(int64_t col, int64_t count, Sink sink) const {
  Block decoded;
  switch (source_.producer) {
    case Producer::kActivation:
      return select(Activations{}, source_.activation, [&]<class Function>(Function) {
        for_each_vector(count, [=, x = Stream<Type>(x_, col)](int64_t i, auto lanes) {
          const Floats values = x.read(i, lanes);
          sink(i, lanes, from_lanes<Floats>([&](int lane) { return Function::apply(values[lane]); }));
        });
      });
    case Producer::kGated:
      return select(GatedActivations{}, source_.activation,
                    [&]<class Function>(Function) { gate<Type, Function>(col, count, sink); });
    case Producer::kGatedResidual:
      return add_gated<Type>(col, count, sink);
    case Producer::kRmsNorm:
    case Producer::kAddRmsNorm:
      return with_factor<Type>(col, count, [&](auto weight) {
        for_each_vector(count, [=, x = Stream<Type>(x_, col), inverse = inverse_rms_](int64_t i, auto lanes) {
          sink(i, lanes, x.read(i, lanes) * inverse * weight.read(i, lanes));
        });
      });
    case Producer::kLoad:
      widen(Type::kId, x_, col, count, decoded);
      break;
    case Producer::kDequantize:
      dequantize(col, count, decoded);
      break;
    case Producer::kDequantizeStatic:
      dequantize_static(col, count, decoded);
      break;
  }
  for_each_vector(count, [&, sink](int64_t i, auto lanes) { sink(i, lanes, load(decoded + i, lanes)); });
}

void RowProducer::produce(int64_t col, int64_t count, float* values) const {
  if (source_.producer == Producer::kLoad) {
    widen(source_.dtype, x_, col, count, values);
    if (source_.dtype != DType::kE4M3) return;
    const float factor = e4m3_source_factor(source_.global_scale, row_);
    for (int64_t i = 0; i < count; ++i) values[i] *= factor;
    return;
  }
  select(FloatTypes{}, source_.dtype, [&]<class Type>(Type) {
    compute<Type>(col, count, [values](int64_t i, auto lanes, Floats unrounded) {
      save(values + i, lanes, round_to<Type>(unrounded));
    });
  });
}

void RowProducer::store(int64_t col, int64_t count, char* row) const {
  select(FloatTypes{}, source_.dtype, [&]<class Type>(Type) {
    compute<Type>(col, count, [output = Stream<Type>(row, col)](int64_t i, auto lanes, Floats values) {
      output.write(i, lanes, values);
    });
  });
}

}  // namespace quantops::cpu::QUANTOPS_ISA
