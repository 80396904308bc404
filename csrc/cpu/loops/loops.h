// The CPU loops. This folder is compiled once for each instruction set, into a namespace of that name.
//
// A producer fills a block of floats that fits the L1 cache and a quantizer drains it, so pairing them
// costs one switch for each block and no extra code.
#pragma once

#include "quantops/backend.h"

namespace quantops::cpu::QUANTOPS_ISA {

inline constexpr int64_t kBlock = 1024;
inline constexpr size_t kCacheLine = 64;
using Block [[gnu::aligned(kCacheLine)]] = float[kBlock];

void store(const Source& source, Rows output, Runtime& runtime);
void quantize(const Source& source, const Quantization& job, Runtime& runtime);
void quantize_static(const Source& source, const StaticQuantization& job, Runtime& runtime);

// For scales that are shared by several rows, or by more values than are worth keeping in a buffer.
void quantize_in_two_passes(const Source& source, const Quantization& job, Runtime& runtime);

}  // namespace quantops::cpu::QUANTOPS_ISA
