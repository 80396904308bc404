// The gated residual and static quantization.
#include "cuda/kernels.h"
#include "cuda/producers.cuh"
#include "cuda/shapes/chunks.cuh"

namespace quantops::cuda {

void store_gated_residual(const Source& source, Rows output, Runtime& runtime) {
  select(FloatTypes{}, source.dtype, [&]<class T>(T) {
    select(List<T, F32>{}, source.factor.dtype,
           [&]<class Gate>(Gate) { store_chunks<GatedResidual<T, Gate>>(source, output, runtime); });
  });
}

void quantize_static(const Source& source, const StaticQuantization& job, Runtime& runtime) {
  select(FloatTypes{}, source.dtype, [&]<class T>(T) {
    select(ByteElements{}, job.element, [&]<class Element>(Element) {
      if (job.scale.is_per_column || job.offset.is_per_column) {
        launch_chunks<8, Load<T>>(source, QuantizeStatic<Element, true>{{}, job}, runtime);
      } else {
        launch_chunks<Load<T>::kQuantizedChunk, Load<T>>(source, QuantizeStatic<Element, false>{{}, job},
                                                         runtime);
      }
    });
  });
}

}  // namespace quantops::cuda
