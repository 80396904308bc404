#include "binding/derivatives/dispatch.h"

namespace quantops::binding {

void residual_gate_add_derivative(Backward& backward) {
  const auto gradient_times = [&](std::string_view name) {
    return widened(backward.gradient()) * widened(backward.tensor(name));
  };
  backward.give("residual", [&] { return backward.gradient(); });
  backward.give("update", [&] { return gradient_times("gate"); });
  backward.give("gate", [&] { return gradient_times("update"); });
}

}  // namespace quantops::binding
