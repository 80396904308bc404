// Registers an operator's function for every device and both forms.
#pragma once

#include <functional>
#include <tuple>

#include "binding/autograd.h"
#include "binding/call.h"

namespace quantops::binding {

class ArgumentReader;

using Body = std::function<void(Call&, ArgumentReader)>;

// In the `.out` overload, the buffers stand between the two.
struct Parameters {
  Parameters(std::string given, std::string by_keyword = "")
      : positional(std::move(given)), keywords(std::move(by_keyword)) {}
  Parameters(const char* given) : positional(given) {}

  std::string positional, keywords;
};

struct Operator {
  std::string name;
  Parameters parameters;
  // The `.out` overload's keywords. Empty for an operator whose arguments include its buffers.
  std::vector<const char*> results;
  Body body;
  Derivative derivative = nullptr;
  bool has_out_form = true;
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

// Hands out a call's positional arguments in order, and apart from them its keyword-only ones.
class ArgumentReader {
 public:
  ArgumentReader(const c10::IValue* positional, const c10::IValue* keywords)
      : positional_(positional), keywords_(keywords) {}

  // A type with an `unbox` of its own can stand for several arguments.
  template <class Type>
  Type next() {
    if constexpr (requires { Type::unbox(*this); })
      return Type::unbox(*this);
    else
      return unbox<Type>(*positional_++);
  }

  template <class Type>
  Type keyword() {
    return unbox<Type>(*keywords_++);
  }

 private:
  const c10::IValue *positional_, *keywords_;
};

template <class Type>
struct Keyword {
  static Keyword unbox(ArgumentReader& reader) { return {reader.keyword<Type>()}; }

  Type value;
};

template <class... Types>
Body boxed(void (*function)(Call&, Types...)) {
  return [function](Call& call, ArgumentReader reader) {
    // Braces evaluate from left to right.
    std::apply(function, std::tuple<Call&, Types...>{call, reader.next<Types>()...});
  };
}

}  // namespace quantops::binding
