// Sends each job to a family of kernels.
#include "cuda/kernels.h"

namespace quantops::cuda {
namespace {

void store(const Source& source, Rows output, Runtime& runtime) {
  switch (source.producer) {
    case Producer::kActivation:
      return store_activation(source, output, runtime);
    case Producer::kGated:
      return store_gated(source, output, runtime);
    case Producer::kGatedResidual:
      return store_gated_residual(source, output, runtime);
    case Producer::kRmsNorm:
    case Producer::kAddRmsNorm:
      return store_norm(source, output, runtime);
    case Producer::kDequantize:
    case Producer::kDequantizeStatic:
      return store_dequantized(source, output, runtime);
    case Producer::kLoad:
      throw std::logic_error("quantops: a plain load has no store kernel");
  }
}

void quantize_loaded(const Source& source, const Quantization& job, Runtime& runtime) {
  if (try_quantize_groups(source, job, runtime) || try_quantize_tiles(source, job, runtime) ||
      try_quantize_spans(source, job, runtime)) {
    return;
  }
  quantize_columns(source, job, runtime);
}

bool try_quantize_fused(const Source& source, const Quantization& job, Runtime& runtime) {
  if (source.producer == Producer::kActivation) return try_quantize_activation(source, job, runtime);
  if (source.producer == Producer::kGated) return try_quantize_gated(source, job, runtime);
  return try_quantize_norm(source, job, runtime);
}

// Fused and unfused give the same bytes, so rare pairings need no kernel of their own.
void quantize_unfused(const Source& source, const Quantization& job, Runtime& runtime) {
  const int64_t stride = round_up(source.cols * bytes_of(source.dtype), 16);
  Source stored = source;
  stored.producer = Producer::kLoad;
  stored.x = {static_cast<char*>(runtime.scratch(source.rows * stride)), stride};
  if (source.cols > 0) store(source, stored.x, runtime);
  quantize_loaded(stored, job, runtime);
}

void quantize(const Source& source, const Quantization& job, Runtime& runtime) {
  if (source.producer == Producer::kLoad)
    quantize_loaded(source, job, runtime);
  else if (!try_quantize_fused(source, job, runtime))
    quantize_unfused(source, job, runtime);
}

}  // namespace

const Backend& backend() {
  static constexpr Backend kKernels = {store, quantize, quantize_static};
  return kKernels;
}

}  // namespace quantops::cuda
