// Converts between stored values and blocks of floats.
#pragma once

#include "cpu/loops/loops.h"

namespace quantops::cpu::QUANTOPS_ISA {

// `col` counts elements from `row`. Four-bit elements start at an even one, and a spare nibble is 0.
void widen(DType type, const char* row, int64_t col, int64_t count, float* values);
void narrow(DType type, const float* values, int64_t count, char* row, int64_t col);

// Rounds at most a block of values to `type` and back.
void round_to(DType type, float* values, int64_t count);

void widen(const Broadcast& operand, int64_t row, int64_t col, int64_t count, float* values);

}  // namespace quantops::cpu::QUANTOPS_ISA
