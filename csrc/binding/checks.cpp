#include "binding/checks.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace quantops::binding {

SymInt rows_of(c10::SymIntArrayRef shape) {
  SymInt rows = 1;
  for (size_t dim = 0; dim + 1 < shape.size(); ++dim) rows *= shape[dim];
  return rows;
}

std::string dtype_name(ScalarType dtype) {
  switch (dtype) {
    case at::kBool:
      return "bool";
    case at::kByte:
      return "uint8";
    case at::kChar:
      return "int8";
    case at::kShort:
      return "int16";
    case at::kInt:
      return "int32";
    case at::kLong:
      return "int64";
    case at::kHalf:
      return "float16";
    case at::kFloat:
      return "float32";
    case at::kDouble:
      return "float64";
    case at::kComplexFloat:
      return "complex64";
    case at::kComplexDouble:
      return "complex128";
    default:
      break;
  }
  std::string name = c10::toString(dtype);
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return name;
}

std::string one_of(const std::vector<std::string>& names) {
  std::string text;
  for (size_t i = 0; i < names.size(); ++i)
    text += (i == 0 ? "" : i + 1 == names.size() ? " or " : ", ") + names[i];
  return text;
}

void check_dtype(const Call& call, std::string_view name, ScalarType dtype,
                 std::initializer_list<ScalarType> allowed) {
  if (std::ranges::find(allowed, dtype) != allowed.end()) return;
  std::vector<std::string> names;
  std::ranges::transform(allowed, std::back_inserter(names), dtype_name);
  names.erase(std::unique(names.begin(), names.end()), names.end());
  call.fail("expected ", name, " to be ", one_of(names), ", got ", dtype_name(dtype));
}

void check_shape(const Call& call, std::string_view name, const Tensor& tensor, c10::SymIntArrayRef shape) {
  const auto are_equal = [](const SymInt& a, const SymInt& b) { return holds(a.sym_eq(b)); };
  if (std::ranges::equal(tensor.sym_sizes(), shape, are_equal)) return;
  call.fail("expected ", name, " to have shape ", shape, ", got ", tensor.sym_sizes());
}

void check_dims(const Call& call, std::string_view name, const Tensor& tensor, int64_t least) {
  if (tensor.dim() >= least) return;
  call.fail("expected ", name, " to have ", least, " or more dimensions, got shape ", tensor.sym_sizes());
}

void check_floats(const Call& call, std::string_view name, const Tensor& tensor, int64_t least_dims) {
  check_dtype(call, name, tensor.scalar_type(), kFloatTypes);
  check_dims(call, name, tensor, least_dims);
}

void check_integers(const Call& call, std::string_view name, const Tensor& tensor) {
  check_dtype(call, name, tensor.scalar_type(), {at::kInt, at::kLong});
}

void check_width_multiple(const Call& call, std::string_view name, const SymInt& width, int64_t multiple) {
  if (holds((width % multiple).sym_eq(0))) return;
  call.fail("expected ", name, " to have a width that is ",
            multiple == 2 ? "even" : c10::str("a multiple of ", multiple), ", got ", width);
}

c10::SymBool broadcasts(c10::SymIntArrayRef sizes, c10::SymIntArrayRef shape) {
  if (sizes.size() > shape.size()) return false;
  c10::SymBool fits = true;
  for (size_t i = 1; i <= sizes.size(); ++i) {
    const SymInt& size = sizes[sizes.size() - i];
    if (size.maybe_as_int() != 1) fits = fits & (size.sym_eq(shape[shape.size() - i]) | size.sym_eq(1));
  }
  return fits;
}

void check_broadcasts(const Call& call, std::string_view name, const Tensor& tensor,
                      c10::SymIntArrayRef shape) {
  if (holds(broadcasts(tensor.sym_sizes(), shape))) return;
  call.fail("expected ", name, " to broadcast to shape ", shape, ", got ", tensor.sym_sizes());
}

void check_side_operand(const Call& call, std::string_view name, const Tensor* tensor, const Tensor& x) {
  if (tensor == nullptr) return;
  check_dtype(call, name, tensor->scalar_type(), {x.scalar_type(), at::kFloat});
  check_broadcasts(call, name, *tensor, x.sym_sizes());
}

int64_t checked_size(const Call& call, std::string_view name, int64_t size) {
  if (size < 1) call.fail("expected ", name, " to be positive, got ", size);
  return std::min(size, int64_t{1} << 56);
}

float rounded_to(ScalarType dtype, float value) {
  if (dtype == at::kBFloat16) return BF16::decode(BF16::encode(value));
  return dtype == at::kHalf ? F16::decode(F16::encode(value)) : value;
}

float to_float32(double value) {
  // C++ leaves the cast undefined for what rounds to Inf.
  constexpr double kRoundsToInfinity = 0x1.FFFFFFp127;
  if (std::abs(value) >= kRoundsToInfinity) value *= std::numeric_limits<double>::infinity();
  return static_cast<float>(value);
}

float checked_non_negative(const Call& call, std::string_view name, double value) {
  if (!(value >= 0)) call.fail("expected ", name, " to be zero or more, got ", value);
  return std::abs(to_float32(value));
}

}  // namespace quantops::binding
