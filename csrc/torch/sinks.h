// Where a producer's values go. Making a sink checks its arguments and declares its results.
#pragma once

#include "torch/registration.h"
#include "torch/scale_layout.h"

namespace quantops::binding {

inline constexpr float kDefaultEps = 1e-10f;
inline constexpr int64_t kWholeRow = int64_t{1} << 60;

struct FormatArguments {
  static constexpr int kArgumentCount = 5;
  static constexpr const char* kSchema =
      "str format, int? group_size=None, str layout=\"row\", str? scale_rule=None, Tensor? global_scale=None";
  static FormatArguments unbox(const c10::IValue* values);

  std::string_view format;
  std::optional<int64_t> group_size;
  std::string_view layout;
  std::optional<std::string_view> scale_rule;
  const Tensor* global_scale;
};

// What the binding needs to know of a format.
struct FormatTraits {
  static FormatTraits of(Format format);
  static FormatTraits named(const Call& call, std::string_view name);

  int64_t checked_group_size(const Call& call, std::optional<int64_t> group_size) const;
  ScaleOptions options(Rounding rounding, ScalarType scale_dtype, float eps) const;
  bool is_fp4() const { return element == DType::kE2M1; }

  Format id;
  const char* name = "";
  DType element;
  ScalarType code_dtype;
  ScalarType scale_dtype;
  int64_t default_group_size = kWholeRow;
  bool has_any_group_size;
  bool has_global_scale;
  ScaleOptions (*make_options)(Rounding, DType, float eps, float qmax, float qmin);
  float qmax, qmin;
};

inline Format symmetric_format(ScalarType code_dtype) {
  if (code_dtype == at::kChar) return Format::kInt8;
  return code_dtype == at::kFloat8_e5m2 ? Format::kFp8E5M2 : Format::kFp8;
}

Rounding checked_rounding(const Call& call, const FormatTraits& format, std::optional<std::string_view> rule);
void check_global_scale(const Call& call, std::string_view name, const Tensor& global_scale,
                        c10::SymIntArrayRef shape);
void check_global_scale(const Call& call, const FormatTraits& format, const Tensor* global_scale,
                        c10::SymIntArrayRef shape);

// The shape with the number of groups for its last size.
Shape grouped(c10::SymIntArrayRef shape, int64_t group_size);

class StoreSink {
 public:
  StoreSink(Call& call, c10::SymIntArrayRef shape, ScalarType dtype, InPlace in_place);
  void run(Source source) const;

 private:
  Call& call_;
  const Tensor& output_;
};

// Groups along the last dimension.
class GroupSink {
 public:
  struct Plan {
    FormatTraits format;
    int64_t group_size;
    Layout layout;
    ScaleOptions options;
    ScalarType scale_dtype;
    const Tensor* global_scale = nullptr;
  };

  GroupSink(Call& call, c10::SymIntArrayRef shape, const Plan& plan);
  GroupSink(Call& call, c10::SymIntArrayRef shape, const FormatArguments& arguments);
  void run(const Source& source) const;

 private:
  Call& call_;
  Plan plan_;
  ScaleLayout layout_;
  const Tensor& codes_;
  const Tensor& scales_;
};

}  // namespace quantops::binding
