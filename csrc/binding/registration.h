// Registers an operator's function for every device and both forms.
#pragma once

#include <functional>
#include <tuple>

#include "binding/autograd.h"
#include "binding/call.h"

namespace quantops::binding {

// Runs an operator on the arguments of its schema, which may be followed by buffers.
using Body = std::function<void(Call&, const c10::IValue* arguments)>;

struct Operator {
  const char* name;
  std::string arguments;
  // The `.out` overload's keywords. Empty for an operator whose arguments include its buffers.
  std::vector<const char*> results;
  Body body;
  Derivative derivative = nullptr;
};

void define(torch::Library& library, const Operator& op);

// The schema parser knows few dtypes by name.
inline std::string schema_default(ScalarType dtype) { return std::to_string(static_cast<int>(dtype)); }

// Arguments are read in place from the dispatcher's stack. An optional tensor is a pointer.
template <class Type>
Type unbox(const c10::IValue& value) {
  if constexpr (std::is_same_v<Type, const Tensor&>) {
    return value.toTensor();
  } else if constexpr (std::is_same_v<Type, const Tensor*>) {
    return value.isTensor() && value.toTensor().defined() ? &value.toTensor() : nullptr;
  } else if constexpr (std::is_same_v<Type, std::string_view>) {
    return value.toStringView();
  } else if constexpr (std::is_same_v<Type, std::optional<std::string_view>>) {
    return value.isNone() ? Type() : Type(value.toStringView());
  } else if constexpr (std::is_same_v<Type, std::vector<int64_t>>) {
    // AOTInductor passes an empty list as None.
    return value.isNone() ? Type() : value.toIntVector();
  } else {
    return value.to<Type>();
  }
}

// A parameter type can stand for several arguments by having `kArgumentCount` and `unbox`.
template <class Type>
concept ArgumentGroup = requires { Type::kArgumentCount; };

template <class Type>
Type unbox_next(const c10::IValue*& next) {
  if constexpr (ArgumentGroup<Type>)
    return Type::unbox(std::exchange(next, next + Type::kArgumentCount));
  else
    return unbox<Type>(*next++);
}

template <class... Parameters>
Body boxed(void (*function)(Call&, Parameters...)) {
  return [function](Call& call, const c10::IValue* next) {
    // Braces evaluate from left to right.
    std::apply(function, std::tuple<Call&, Parameters...>{call, unbox_next<Parameters>(next)...});
  };
}

}  // namespace quantops::binding
