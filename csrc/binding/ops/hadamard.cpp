// The Hadamard transform of blocks along the last dimension.
#include "binding/checks.h"
#include "binding/derivatives.h"
#include "binding/sinks.h"

namespace quantops::binding {
namespace {

void hadamard_transform(Call& call, const Tensor& x, int64_t size) {
  check_floats(call, "x", x, 1);
  const transforms::Hadamard hadamard = checked_hadamard(call, "size", size, x.sym_size(-1));
  const StoreSink sink(call, x.sym_sizes(), x.scalar_type(), InPlace::kYes);
  if (!call.start()) return;
  Job job = load_of(call, x);
  job.hadamard = hadamard;
  sink.run(job);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  define(library, {"hadamard_transform",
                   "Tensor x, int size",
                   {"output"},
                   boxed(hadamard_transform),
                   hadamard_derivative});
}

}  // namespace quantops::binding
