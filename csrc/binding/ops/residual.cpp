// The gated residual of diffusion transformers.
#include "binding/checks.h"
#include "binding/derivatives.h"
#include "binding/sinks.h"

namespace quantops::binding {
namespace {

void residual_gate_add(Call& call, const Tensor& residual, const Tensor& update, const Tensor& gate) {
  check_floats(call, "residual", residual, 0);
  check_dtype(call, "update", update.scalar_type(), {residual.scalar_type()});
  check_shape(call, "update", update, residual.sym_sizes());
  check_side_operand(call, "gate", &gate, residual);
  const Tensor& output = call.result(residual.sym_sizes(), residual.scalar_type(), InPlace::kYes);
  if (!call.start()) return;
  const Elementwise operands(call, output);
  Job job = operands.job(residual.scalar_type());
  job.producer =
      producers::GatedResidual{operands.input(update), operands.input(residual), operands.side_input(gate)};
  job.sink = sinks::Store{operands.output()};
  call.run(job);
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
