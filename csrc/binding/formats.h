// The arguments that choose a format, checked against its spec.
#pragma once

#include "binding/registration.h"

namespace quantops::binding {

inline constexpr float kDefaultEps = 1e-10f;
inline constexpr int64_t kWholeRow = int64_t{1} << 60;

struct FormatArguments {
  static constexpr const char* kSchema =
      "str format, int? group_size=None, str layout=\"row\", str? scale_rule=None, Tensor? global_scale=None";
  static constexpr const char* kKeywords = "Tensor? static_scale=None, int hadamard=0";
  static FormatArguments unbox(ArgumentReader& reader);

  std::string_view format;
  std::optional<int64_t> group_size;
  std::string_view layout;
  std::optional<std::string_view> scale_rule;
  const Tensor* global_scale;
  const Tensor* static_scale;
  int64_t hadamard;
};

// The torch dtypes of a format's results.
ScalarType code_dtype_of(const FormatSpec& format);
ScalarType scale_dtype_of(const FormatSpec& format);

const FormatSpec& symmetric_format(ScalarType code_dtype);
ScaleOptions options_of(const FormatSpec& format, Rounding rounding, ScalarType scale_dtype, float eps);

const FormatSpec& checked_format(const Call& call, std::string_view name);
// For the operators that take no format that is for weights.
const FormatSpec& checked_activation_format(const Call& call, std::string_view name);
void check_layout(const Call& call, const FormatSpec& format, std::string_view layout);
int64_t checked_group_size(const Call& call, const FormatSpec& format, std::optional<int64_t> group_size);
const NamedRule& checked_rule(const Call& call, const FormatSpec& format,
                              std::optional<std::string_view> name);
transforms::Hadamard checked_hadamard(const Call& call, std::string_view name, int64_t size,
                                      const SymInt& width);

void check_global_scale(const Call& call, std::string_view name, const Tensor& global_scale,
                        c10::SymIntArrayRef shape, std::initializer_list<ScalarType> dtypes = {at::kFloat});
void check_global_scale(const Call& call, const FormatSpec& format, const Tensor* global_scale,
                        c10::SymIntArrayRef shape, std::initializer_list<ScalarType> dtypes = {at::kFloat});

// The shape with the number of groups for its last size.
Shape grouped(c10::SymIntArrayRef shape, int64_t group_size);
// The same with the number of tiles for its last two.
Shape tiled(c10::SymIntArrayRef shape, int64_t tile_rows, int64_t tile_cols);
Tiling tiling_of(const Tensor& values, int64_t tile_rows, int64_t tile_cols);

}  // namespace quantops::binding
