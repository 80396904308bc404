// Converts between stored values, of a type known at run time, and blocks of floats.
#pragma once

#include "cpu/loops/loops.h"

namespace quantops::cpu::QUANTOPS_ISA {

// `col` counts elements from `row`. Four-bit elements start at an even one, and a spare nibble is 0.
void widen(DType type, char* row, int64_t col, int64_t count, float* values);
void narrow(DType type, const float* values, int64_t count, char* row, int64_t col);

void widen(const Broadcast& operand, int64_t row, int64_t col, int64_t count, float* values);

}  // namespace quantops::cpu::QUANTOPS_ISA
