// Activations, stored or quantized.
#include "cuda/fusions.cuh"

namespace quantops::cuda {

void store_activation(const Source& source, Rows output, Runtime& runtime) {
  Fusions<Activate, Activations>::store(source, output, runtime);
}

bool try_quantize_activation(const Source& source, const Quantization& job, Runtime& runtime) {
  return Fusions<Activate, Activations>::try_quantize(source, job, runtime);
}

}  // namespace quantops::cuda
