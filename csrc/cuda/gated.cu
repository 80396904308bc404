// Gated activations, stored or quantized.
#include "cuda/fusions.cuh"

namespace quantops::cuda {

void store_gated(const Source& source, Rows output, Runtime& runtime) {
  Fusions<Gated, GatedActivations>::store(source, output, runtime);
}

bool try_quantize_gated(const Source& source, const Quantization& job, Runtime& runtime) {
  return Fusions<Gated, GatedActivations>::try_quantize(source, job, runtime);
}

}  // namespace quantops::cuda
