// Argument checks. They build no message unless they fail, and hold for symbolic sizes.
#pragma once

#include <initializer_list>

#include "binding/call.h"

namespace quantops::binding {

inline constexpr std::initializer_list<ScalarType> kFloatTypes = {at::kBFloat16, at::kHalf, at::kFloat};

// On symbolic sizes this records an assumption, and does not specialise them.
inline bool holds(const c10::SymBool& condition) { return condition.expect_true(__FILE__, __LINE__); }

inline SymInt ceil_div(const SymInt& value, int64_t step) {
  return step == 1 ? value : (value + (step - 1)) / step;
}
inline SymInt round_up(const SymInt& value, int64_t step) { return ceil_div(value, step) * step; }

inline Shape shape_of(const Tensor& tensor) {
  return Shape(tensor.sym_sizes().begin(), tensor.sym_sizes().end());
}

inline Shape with_last(c10::SymIntArrayRef shape, SymInt size) {
  Shape result(shape.begin(), shape.end());
  result.back() = std::move(size);
  return result;
}

// The product of all sizes but the last.
SymInt rows_of(c10::SymIntArrayRef shape);

c10::SymBool broadcasts(c10::SymIntArrayRef sizes, c10::SymIntArrayRef shape);

std::string dtype_name(ScalarType dtype);

// "a, b or c"
std::string one_of(const std::vector<std::string>& names);

void check_dtype(const Call& call, std::string_view name, ScalarType dtype,
                 std::initializer_list<ScalarType> allowed);
void check_shape(const Call& call, std::string_view name, const Tensor& tensor, c10::SymIntArrayRef shape);
void check_dims(const Call& call, std::string_view name, const Tensor& tensor, int64_t least);
void check_floats(const Call& call, std::string_view name, const Tensor& tensor, int64_t least_dims);
void check_integers(const Call& call, std::string_view name, const Tensor& tensor);
void check_width_multiple(const Call& call, std::string_view name, const SymInt& width, int64_t multiple);
void check_broadcasts(const Call& call, std::string_view name, const Tensor& tensor,
                      c10::SymIntArrayRef shape);

// One that is optional, has the dtype of `x` or float32, and broadcasts to it.
void check_side_operand(const Call& call, std::string_view name, const Tensor* tensor, const Tensor& x);

// Sizes are capped far above any tensor's, so that arithmetic on them cannot overflow.
int64_t checked_size(const Call& call, std::string_view name, int64_t size);
float checked_non_negative(const Call& call, std::string_view name, double value);
float to_float32(double value);
// The nearest value of a float dtype.
float rounded_to(ScalarType dtype, float value);

// The id of the list's member that has this name.
template <class... Types>
auto checked_name(const Call& call, std::string_view argument, std::string_view name, List<Types...>) {
  std::common_type_t<decltype(Types::kId)...> id{};
  if (!((name == Types::kName && (id = Types::kId, true)) || ...)) {
    call.fail("expected ", argument, " to be ", one_of({Types::kName...}), ", got '", name, "'");
  }
  return id;
}

}  // namespace quantops::binding
