#include "binding/derivatives/dispatch.h"

namespace quantops::binding {

// The transform's matrix is symmetric.
void hadamard_derivative(Backward& backward) {
  backward.give("x", [&] {
    return call_operator("quantops::hadamard_transform", {backward.gradient(), backward["size"]});
  });
}

}  // namespace quantops::binding
