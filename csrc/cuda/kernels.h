// The families of kernels, one translation unit each. A `try_` function declines what it has no kernel for.
#pragma once

#include "quantops/backend.h"

namespace quantops::cuda {

void store_activation(const Source& source, Rows output, Runtime& runtime);
void store_gated(const Source& source, Rows output, Runtime& runtime);
void store_gated_residual(const Source& source, Rows output, Runtime& runtime);
void store_norm(const Source& source, Rows output, Runtime& runtime);
void store_dequantized(const Source& source, Rows output, Runtime& runtime);

bool try_quantize_activation(const Source& source, const Quantization& job, Runtime& runtime);
bool try_quantize_gated(const Source& source, const Quantization& job, Runtime& runtime);
bool try_quantize_norm(const Source& source, const Quantization& job, Runtime& runtime);

// These take plain loads: groups within a row, tiles that fit a block, long runs of values, and the rest.
bool try_quantize_groups(const Source& source, const Quantization& job, Runtime& runtime);
bool try_quantize_tiles(const Source& source, const Quantization& job, Runtime& runtime);
bool try_quantize_spans(const Source& source, const Quantization& job, Runtime& runtime);
void quantize_columns(const Source& source, const Quantization& job, Runtime& runtime);

void quantize_static(const Source& source, const StaticQuantization& job, Runtime& runtime);

}  // namespace quantops::cuda
