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

void store(const Job& job, const sinks::Store& sink, Runtime& runtime);
void store_rotated(const Job& job, const transforms::Rope& rope, const sinks::Store& sink, Runtime& runtime);
void quantize_static(const Job& job, const sinks::QuantizeStatic& sink, Runtime& runtime);
void quantize_groups(const Job& job, const sinks::Quantize& sink, Runtime& runtime);

// For scales that are shared by several rows, or by more values than are worth keeping in a buffer.
void quantize_tiles(const Job& job, const producers::Load& loaded, const sinks::Quantize& sink,
                    Runtime& runtime);
void transpose(const Job& job, const producers::Transpose& transposed, const sinks::Store& sink,
               Runtime& runtime);

void backpropagate(const ActivationBackward& pass, Runtime& runtime);
void backpropagate(const NormBackward& pass, Runtime& runtime);

}  // namespace quantops::cpu::QUANTOPS_ISA
