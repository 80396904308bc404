#include "cpu/loops/convert.h"

#include "cpu/loops/vectors.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

using StoredTypes = List<BF16, F16, F32, E4M3, E5M2, Int8, UInt8, E2M1, UInt4>;

}  // namespace

void widen(DType type, char* row, int64_t col, int64_t count, float* values) {
  const auto convert = [=]<class Type>(Type) {
    const Stream<Type> stored(row, col);
    for_each_vector(count, [=](int64_t i, auto lanes) { save(values + i, lanes, stored.read(i, lanes)); });
  };
  if (type == DType::kInt32) return convert(Int32{});
  select(StoredTypes{}, type, convert);
}

void narrow(DType type, const float* values, int64_t count, char* row, int64_t col) {
  select(StoredTypes{}, type, [=]<class Type>(Type) {
    const Stream<Type> stored(row, col);
    for_each_vector(count, [=](int64_t i, auto lanes) { stored.write(i, lanes, load(values + i, lanes)); });
  });
}

void widen(const Broadcast& operand, int64_t row, int64_t col, int64_t count, float* values) {
  if (operand.is_per_column) return widen(operand.dtype, operand.rows.at(row), col, count, values);
  float value = 0;
  if (operand.is_present()) widen(operand.dtype, operand.rows.at(row), 0, 1, &value);
  for (int64_t i = 0; i < count; ++i) values[i] = value;
}

}  // namespace quantops::cpu::QUANTOPS_ISA
