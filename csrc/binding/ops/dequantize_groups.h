// The decoder that other operators wrap.
#pragma once

#include "binding/call.h"

namespace quantops::binding {

void dequantize_groups(Call& call, const Tensor& q, const Tensor& scale, std::string_view format_name,
                       std::optional<int64_t> requested_size, std::optional<std::string_view> layout_name,
                       const Tensor* global_scale, ScalarType out_dtype);

}  // namespace quantops::binding
