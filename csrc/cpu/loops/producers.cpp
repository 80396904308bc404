#include "cpu/loops/producers.h"

#include "cpu/loops/convert.h"
#include "cpu/loops/hadamard.h"
#include "cpu/loops/parallel.h"
#include "cpu/loops/vectors.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

// The sum of term(values) over a stream. The order of additions depends on `count` alone, and not on the
// instruction set.
template <class Type, class Term>
double sum_of(Stream<Type> stream, int64_t count, Term term) {
  constexpr int kSums = 32, kVectors = kSums / kLanes;
  Floats vectors[kVectors] = {};
  const auto add = [&](int64_t first, int64_t i, auto lanes) {
    const Floats terms = term(stream.read(first + i, lanes));
    vectors[i / kLanes] +=
        lanes == kLanes ? terms
                        : from_lanes<Floats>([&](int lane) { return lane < lanes ? terms[lane] : 0.0f; });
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

// At most a block of one row.
struct Place {
  int64_t row, col, count;
  RowStatistics statistics;

  template <class Type>
  Stream<Type> in(const Rows& rows) const {
    return {rows.at(row), col};
  }
};

// Calls body(stream) with a side operand, in `Type` or float32.
template <class Type, class Body>
void with_stream(const Broadcast& operand, const Place& place, Body body) {
  if (operand.is_per_column && operand.dtype == Type::kId)
    return body(Stream<Type>(operand.rows.at(place.row), place.col));
  Block widened;
  widen(operand, place.row, place.col, place.count, widened);
  body(Stream<F32>(reinterpret_cast<char*>(widened), 0));
}

// A producer has one of two functions, whose values are not yet rounded. `fill` writes them to a block.
// `emit` calls sink(index, lanes, values) on each vector, so that they can stay in registers.

void fill(const producers::Load& producer, const Place& place, DType dtype, float* values) {
  widen(dtype, producer.x.at(place.row), place.col, place.count, values);
}

void fill(const producers::Gather& producer, const Place& place, DType dtype, float* values) {
  widen(dtype, producer.x.at(producer.indices[place.row]), place.col, place.count, values);
}

void fill(const producers::LoadE4M3& producer, const Place& place, DType, float* values) {
  widen(DType::kE4M3, producer.x.at(place.row), place.col, place.count, values);
  const float factor = producers::e4m3_factor(producer.global_scale, place.row);
  for (int64_t i = 0; i < place.count; ++i) values[i] *= factor;
}

void fill(const producers::Transpose&, const Place&, DType, float*) {
  throw std::logic_error("quantops: a transposition has no rows to produce");
}

template <class Type>
void decode_int4(const producers::Decode& producer, const Place& place, float* __restrict values) {
  const ScaleView &scales = producer.scales, &zero_points = producer.zero_points;
  const int64_t row = place.row, size = producer.tiling.tile_cols;
  widen(DType::kUInt4, producer.codes.at(row), place.col, place.count, values);
  for (int64_t i = 0, group = place.col / size; i < place.count; ++group) {
    const float scale = scales.load_float(scales.strided_at(row, group));
    const float offset =
        zero_points.is_present() ? zero_point_offset(*zero_points.strided_at(row, group)) : 0.0f;
    const int64_t end = at_most((group + 1) * size - place.col, place.count);
    if (__builtin_fabsf(scale) * UInt4::kWidestDifference > Type::kLargest) {
      for (; i < end; ++i) values[i] = scale_code<Type>(values[i] - offset, scale);
    }
    for (; i < end; ++i) values[i] = (values[i] - offset) * scale;
  }
}

template <class Type>
void decode(const producers::Decode& producer, const Place& place, float* __restrict values) {
  if (producer.element == DType::kUInt4) return decode_int4<Type>(producer, place, values);
  const Tiling& tiling = producer.tiling;
  const int64_t row = place.row, col = place.col, count = place.count;
  const int64_t band = tiling.tile_rows == 1 ? row
                                             : row / tiling.batch_rows * tiling.bands_per_batch() +
                                                   row % tiling.batch_rows / tiling.tile_rows;
  const ScaleView& scales = producer.scales;
  const float global = producer.global_scale.at(row);
  float largest_code = 0;
  select(GroupElements{}, producer.element,
         [&]<class Element>(Element) { largest_code = -Element::kLowest; });
  widen(producer.element, producer.codes.at(row), col, count, values);
  int64_t i = 0;
  for (int64_t group = col / tiling.tile_cols; i < count; ++group) {
    // The spare nibble of an odd FP4 row can lie past the last group.
    const float scale = scales.load(scales.at(band, at_most(group, scales.groups - 1)), global);
    const int64_t end = at_most((group + 1) * tiling.tile_cols - col, count);
    if (__builtin_fabsf(scale) * largest_code > Type::kLargest) {
      for (; i < end; ++i) values[i] = scale_code<Type>(values[i], scale);
    }
    for (; i < end; ++i) values[i] *= scale;
  }
}

template <class Type>
void decode(const producers::DecodeStatic& producer, const Place& place, float* __restrict values) {
  const int64_t row = place.row, col = place.col, count = place.count;
  Block other;
  widen(producer.element, producer.codes.at(row), col, count, values);
  if (producer.zero_point.is_present()) {
    widen(producer.zero_point, row, col, count, other);
    for (int64_t i = 0; i < count; ++i) values[i] -= other[i];
  }
  widen(producer.scale, row, col, count, other);
  for (int64_t i = 0; i < count; ++i) values[i] = scale_code<Type>(values[i], other[i]);
}

template <class Decoder>
  requires requires(Decoder decoder) { decoder.codes; }
void fill(const Decoder& producer, const Place& place, DType dtype, float* values) {
  select(FloatTypes{}, dtype, [&]<class Type>(Type) { decode<Type>(producer, place, values); });
}

template <class Producer>
concept Fills = requires(const Producer& producer, Place place, float* values) {
  fill(producer, place, DType::kF32, values);
};

template <class Type, class Sink>
void emit(const Fills auto& producer, const Place& place, Sink sink) {
  Block values;
  fill(producer, place, Type::kId, values);
  for_each_vector(place.count, [&, sink](int64_t i, auto lanes) { sink(i, lanes, load(values + i, lanes)); });
}

template <class Type, class Sink>
void emit(const producers::Activate& producer, const Place& place, Sink sink) {
  select(Activations{}, producer.function, [&]<class Function>(Function) {
    for_each_vector(place.count, [=, x = place.in<Type>(producer.x)](int64_t i, auto lanes) {
      const Floats values = x.read(i, lanes);
      sink(i, lanes, from_lanes<Floats>([&](int lane) { return Function::apply(values[lane]); }));
    });
  });
}

template <class Function, class Halves, class Sink>
void emit_gated(Halves gates, Halves ups, std::optional<float> limit, int64_t count, Sink sink) {
  const auto plain = [=](int64_t i, auto lanes) {
    const Floats gate = gates.read(i, lanes), up = ups.read(i, lanes);
    return from_lanes<Floats>([&](int lane) { return apply_gated<Function>(gate[lane], up[lane]); });
  };
  if (!limit) return map_vectors(count, plain, sink);
  for_each_vector(count, [=, bound = *limit](int64_t i, auto lanes) {
    const Floats gate = gates.read(i, lanes), up = ups.read(i, lanes);
    sink(i, lanes, from_lanes<Floats>([&](int lane) {
           float limited_gate = gate[lane], limited_up = up[lane];
           apply_limit(limited_gate, limited_up, bound);
           return apply_gated<Function>(limited_gate, limited_up);
         }));
  });
}

template <class Function, class Type, class Sink>
void emit_rounded_gated(Stream<Type> gates, Stream<Type> ups, float limit, int64_t count, Sink sink) {
  const auto product = [=](int64_t i, auto lanes) {
    const Floats gate = gates.read(i, lanes), up = ups.read(i, lanes);
    const Floats activated =
        from_lanes<Floats>([&](int lane) { return Function::apply(at_most(gate[lane], limit)); });
    return round_to<Type>(activated) *
           from_lanes<Floats>([&](int lane) { return clamp(up[lane], -limit, limit); });
  };
  for_each_vector(count, [=](int64_t i, auto lanes) { sink(i, lanes, product(i, lanes)); });
}

template <class Type, class Sink>
void emit(const producers::Gated& producer, const Place& place, Sink sink) {
  char* x = producer.x.at(place.row);
  const int64_t col = place.col, count = place.count;
  select(AllGatings{}, producer.function, [&]<class Function>(Function) {
    if constexpr (Function::kInterleaved) {
      alignas(Block) float pairs[2 * kBlock];
      Block gates, ups;
      widen(Type::kId, x, 2 * col, 2 * count, pairs);
      for (int64_t i = 0; i < count; ++i) gates[i] = pairs[2 * i], ups[i] = pairs[2 * i + 1];
      emit_gated<Function>(Stream<F32>(reinterpret_cast<char*>(gates), 0),
                           Stream<F32>(reinterpret_cast<char*>(ups), 0), producer.limit, count, sink);
    } else {
      const Stream<Type> gates(x, col), ups(x + producer.up_offset, col);
      if constexpr (IsPlainProduct<Function> && Type::kBits == 16) {
        if (producer.rounds_activation)
          return emit_rounded_gated<Function>(gates, ups, producer.limit.value_or(__builtin_inff()), count,
                                              sink);
      }
      emit_gated<Function>(gates, ups, producer.limit, count, sink);
    }
  });
}

template <class Type, class Sink>
void emit(const producers::GatedResidual& producer, const Place& place, Sink sink) {
  const Stream<Type> update = place.in<Type>(producer.update), residual = place.in<Type>(producer.residual);
  const bool rounds = producer.gate.dtype == Type::kId;
  with_stream<Type>(producer.gate, place, [&](auto gate) {
    for_each_vector(place.count, [=](int64_t i, auto lanes) {
      const Floats product = update.read(i, lanes) * gate.read(i, lanes);
      sink(i, lanes, (rounds ? round_to<Type>(product) : product) + residual.read(i, lanes));
    });
  });
}

// Writes residual + x * gate, whose product is rounded as that of a gated residual is.
template <class Type, class Sum>
void write_sum(const producers::Norm& norm, const Place& place) {
  const Stream<Type> x = place.in<Type>(norm.x);
  const Stream<Sum> residual = place.in<Sum>(norm.residual), sum = place.in<Sum>(norm.sum);
  if (!norm.gate.is_present()) {
    return for_each_vector(place.count, [=](int64_t i, auto lanes) {
      sum.write(i, lanes, x.read(i, lanes) + residual.read(i, lanes));
    });
  }
  const bool rounds = norm.gate.dtype == Sum::kId;
  with_stream<Type>(norm.gate, place, [&](auto gate) {
    for_each_vector(place.count, [=](int64_t i, auto lanes) {
      const Floats product = x.read(i, lanes) * gate.read(i, lanes);
      sum.write(i, lanes, (rounds ? round_to<Sum>(product) : product) + residual.read(i, lanes));
    });
  });
}

// Calls body(type, rows) with what the norm reads.
template <class Type, class Body>
void with_normalized_rows(const producers::Norm& norm, Body body) {
  if (norm.adds() && norm.sum_dtype != Type::kId) return body(F32{}, norm.sum);
  body(Type{}, norm.adds() ? norm.sum : norm.x);
}

// Also writes the row's `sum`.
template <class Type>
RowStatistics measure_row(const producers::Norm& norm, int64_t row, int64_t cols) {
  RowStatistics statistics;
  with_normalized_rows<Type>(norm, [&]<class Sum>(Sum, const Rows& rows) {
    const auto mean_of = [&](bool is_first_pass, auto term) {
      double total = 0;
      for_each_block({row, 0, cols}, [&](int64_t col, int64_t count) {
        if (is_first_pass && norm.adds()) write_sum<Type, Sum>(norm, {row, col, count, {}});
        total += sum_of(Stream<Sum>(rows.at(row), col), count, term);
      });
      return total / static_cast<double>(cols);
    };
    if (norm.centers)
      statistics.mean = static_cast<float>(mean_of(true, [](Floats values) { return values; }));
    const double variance =
        norm.centers
            ? mean_of(false,
                      [mean = statistics.mean](Floats values) { return (values - mean) * (values - mean); })
            : mean_of(true, [](Floats values) { return values * values; });
    // The second term makes NaN, and not zeros, of a row whose squares overflow.
    statistics.inverse_deviation = static_cast<float>(1 / __builtin_sqrt(variance + norm.eps) + 0 * variance);
  });
  return statistics;
}

template <class Type, class Sink>
void emit_ungated(const producers::Norm& norm, const Place& place, Sink sink) {
  const float mean = place.statistics.mean, inverse = place.statistics.inverse_deviation;
  const bool reads_type = !norm.adds() || norm.sum_dtype == Type::kId;
  const auto streams = [](const Broadcast& operand) {
    return operand.is_per_column && operand.dtype == Type::kId;
  };
  if (reads_type && streams(norm.mod_scale) && streams(norm.mod_shift) && !norm.weight.is_present() &&
      !norm.bias.is_present()) {
    const Stream<Type> x = place.in<Type>(norm.adds() ? norm.sum : norm.x),
                       scale(norm.mod_scale.rows.at(place.row), place.col),
                       shift(norm.mod_shift.rows.at(place.row), place.col);
    return for_each_vector(place.count, [=](int64_t i, auto lanes) {
      sink(i, lanes,
           (x.read(i, lanes) - mean) * inverse * (scale.read(i, lanes) + 1.0f) + shift.read(i, lanes));
    });
  }
  if (reads_type && norm.only_weighs()) {
    const Stream<Type> x = place.in<Type>(norm.adds() ? norm.sum : norm.x);
    return with_stream<Type>(norm.weight, place, [&](auto weight) {
      for_each_vector(place.count, [=, offset = norm.weight_offset](int64_t i, auto lanes) {
        sink(i, lanes, x.read(i, lanes) * inverse * (weight.read(i, lanes) + offset));
      });
    });
  }
  // A short loop for each operand that is there.
  Block block;
  float* values = block;
  with_normalized_rows<Type>(norm, [&]<class Sum>(Sum, const Rows& rows) {
    for_each_vector(place.count, [=, x = place.in<Sum>(rows)](int64_t i, auto lanes) {
      save(values + i, lanes, (x.read(i, lanes) - mean) * inverse);
    });
  });
  const auto apply = [&](const Broadcast& operand, auto combine) {
    if (!operand.is_present()) return;
    with_stream<Type>(operand, place, [&](auto stream) {
      for_each_vector(place.count, [=](int64_t i, auto lanes) {
        save(values + i, lanes, combine(load(values + i, lanes), stream.read(i, lanes)));
      });
    });
  };
  const auto times = [](float offset) {
    return [offset](Floats so_far, Floats factor) { return so_far * (factor + offset); };
  };
  const auto plus = [](Floats so_far, Floats term) { return so_far + term; };
  apply(norm.weight, times(norm.weight_offset));
  apply(norm.bias, plus);
  apply(norm.mod_scale, times(1));
  apply(norm.mod_shift, plus);
  for_each_vector(place.count, [=](int64_t i, auto lanes) { sink(i, lanes, load(values + i, lanes)); });
}

template <class Type>
void fill_ungated(const producers::Norm& norm, const Place& place, float* values) {
  emit_ungated<Type>(norm, place,
                     [values](int64_t i, auto lanes, Floats each) { save(values + i, lanes, each); });
}

template <class Type, class Sink>
void emit(const producers::Norm& norm, const Place& place, Sink sink) {
  if (!norm.gates_output()) return emit_ungated<Type>(norm, place, sink);
  Block block;
  float* values = block;
  fill_ungated<Type>(norm, place, values);
  select(OutputActivations{}, norm.output_activation, [&]<class Function>(Function) {
    for_each_vector(place.count, [=, gates = place.in<Type>(norm.output_gate)](int64_t i, auto lanes) {
      const Floats gate = gates.read(i, lanes);
      sink(i, lanes, load(values + i, lanes) * from_lanes<Floats>([&](int lane) {
                       return Function::apply(gate[lane]);
                     }));
    });
  });
}

template <class Type, class Sink>
void emit_any(const AnyProducer& any, const Place& place, Sink sink) {
  std::visit([&](const auto& producer) { emit<Type>(producer, place, sink); }, any);
}

}  // namespace

RowProducer::RowProducer(const Job& job, int64_t row) : job_(job), row_(row) {
  if (const auto* norm = std::get_if<producers::Norm>(&job.producer)) {
    select(FloatTypes{}, job.dtype,
           [&]<class Type>(Type) { statistics_ = measure_row<Type>(*norm, row, job.cols); });
  }
}

void RowProducer::produce(int64_t col, int64_t count, float* values) const {
  const int size = job_.hadamard.size;
  if (size == 0) return produce_unrotated(col, count, values);
  // Groups of an odd size can start and end within the transform's blocks.
  const int64_t first = col / size * size, end = round_up(col + count, size);
  alignas(Block) float whole[kBlock + 2 * transforms::Hadamard::kLargest];
  for_each_block({row_, first, end},
                 [&](int64_t at, int64_t length) { produce_unrotated(at, length, whole + (at - first)); });
  rotate(whole, end - first, job_.hadamard);
  select(FloatTypes{}, job_.dtype, [&]<class Type>(Type) {
    for_each_vector(count, [=, from = whole + (col - first)](int64_t i, auto lanes) {
      save(values + i, lanes, round_to<Type>(load(from + i, lanes)));
    });
  });
}

void RowProducer::produce_unrotated(int64_t col, int64_t count, float* values) const {
  const Place place = {row_, col, count, statistics_};
  // What was only loaded needs no rounding.
  if (const auto* loaded = std::get_if<producers::Load>(&job_.producer))
    return fill(*loaded, place, job_.dtype, values);
  select(FloatTypes{}, job_.dtype, [&]<class Type>(Type) {
    emit_any<Type>(job_.producer, place, [values](int64_t i, auto lanes, Floats unrounded) {
      save(values + i, lanes, round_to<Type>(unrounded));
    });
  });
}

void RowProducer::store(int64_t col, int64_t count, char* row) const {
  if (job_.hadamard.size != 0) {
    Block values;
    produce(col, count, values);
    return narrow(job_.dtype, values, count, row, col);
  }
  const Place place = {row_, col, count, statistics_};
  select(FloatTypes{}, job_.dtype, [&]<class Type>(Type) {
    emit_any<Type>(job_.producer, place,
                   [output = Stream<Type>(row, col)](int64_t i, auto lanes, Floats values) {
                     output.write(i, lanes, values);
                   });
  });
}

}  // namespace quantops::cpu::QUANTOPS_ISA
