// Pairs a producer with every dtype, every function of a list and every sink.
#pragma once

#include "cuda/groups.cuh"
#include "cuda/producers.cuh"

namespace quantops::cuda {

template <template <class, class> class Producer, class Functions>
struct Fusions {
  static void store(const Source& source, Rows output, Runtime& runtime) {
    select(FloatTypes{}, source.dtype, [&]<class T>(T) {
      select(Functions{}, source.activation,
             [&]<class Function>(Function) { store_chunks<Producer<T, Function>>(source, output, runtime); });
    });
  }

  static bool try_quantize(const Source& source, const Quantization& job, Runtime& runtime) {
    bool is_done = false;
    select(FloatTypes{}, source.dtype, [&]<class T>(T) {
      select(Functions{}, source.activation, [&]<class Function>(Function) {
        is_done = try_named_formats<Producer<T, Function>>(source, job, runtime);
      });
    });
    return is_done;
  }
};

}  // namespace quantops::cuda
