// The gated residual of diffusion transformers.
#include "torch/checks.h"
#include "torch/derivatives.h"
#include "torch/sinks.h"

namespace quantops::binding {
namespace {

void residual_gate_add(Call& call, const Tensor& residual, const Tensor& update, const Tensor& gate) {
  check_floats(call, "residual", residual, 0);
  check_dtype(call, "update", update.scalar_type(), {residual.scalar_type()});
  check_shape(call, "update", update, residual.sym_sizes());
  check_dtype(call, "gate", gate.scalar_type(), {residual.scalar_type(), at::kFloat});
  check_broadcasts(call, "gate", gate, residual.sym_sizes());
  const StoreSink sink(call, residual.sym_sizes(), residual.scalar_type(), InPlace::kYes);
  if (!call.start()) return;
  Source source = source_of(call, update);
  source.producer = Producer::kGatedResidual;
  source.second = as_rows(call, residual, Access::kRead);
  source.factor = as_broadcast(call, gate, residual.sizes());
  sink.run(source);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  for (const char* name : {"residual_gate_add", "diffusion_residual_gate_add"}) {
    define(library, {name,
                     "Tensor residual, Tensor update, Tensor gate",
                     {"output"},
                     boxed(residual_gate_add),
                     residual_gate_add_derivative});
  }
}

}  // namespace quantops::binding
