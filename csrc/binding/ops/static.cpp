// Quantizing and dequantizing with scales that the caller gives.
#include "binding/checks.h"
#include "binding/sinks.h"

namespace quantops::binding {
namespace {

constexpr std::initializer_list<ScalarType> kCodeTypes = {at::kChar, at::kByte, at::kFloat8_e4m3fn,
                                                          at::kFloat8_e5m2};

void check_operands(const Call& call, const Tensor& values, ScalarType code_dtype, const Tensor& scale,
                    const Tensor* offset) {
  check_floats(call, "scale", scale, 0);
  check_broadcasts(call, "scale", scale, values.sym_sizes());
  if (offset == nullptr) return;
  if (c10::isFloatingType(code_dtype))
    call.fail("expected no offset for ", dtype_name(code_dtype), " codes, got a tensor");
  if (!c10::isIntegralType(offset->scalar_type(), /*includeBool=*/false)) {
    call.fail("expected offset to have an integer dtype, got ", dtype_name(offset->scalar_type()));
  }
  check_broadcasts(call, "offset", *offset, values.sym_sizes());
}

Broadcast as_zero_point(Call& call, const Elementwise& operands, const Tensor* offset) {
  if (offset == nullptr) return {};
  const ScalarType dtype = offset->scalar_type();
  if (dtype == at::kInt || dtype == at::kChar || dtype == at::kByte) return operands.side_input(*offset);
  if (call.is_logging) call.log("copy: offset is converted to float32");
  return operands.side_input(call.keep(offset->to(at::kFloat)));
}

void quantize(Call& call, const Tensor& x, const Tensor& scale, const Tensor* offset, ScalarType out_dtype) {
  check_floats(call, "x", x, 0);
  check_dtype(call, "out_dtype", out_dtype, kCodeTypes);
  check_operands(call, x, out_dtype, scale, offset);
  const Tensor& q = call.result(x.sym_sizes(), out_dtype);
  if (!call.start()) return;
  const Elementwise operands(call, q);
  Job job = operands.job(x.scalar_type());
  job.producer = producers::Load{operands.input(x)};
  job.sink = sinks::QuantizeStatic{to_dtype(out_dtype), operands.output(), operands.side_input(scale),
                                   as_zero_point(call, operands, offset)};
  call.run(job);
}

void dequantize(Call& call, const Tensor& q, const Tensor& scale, const Tensor* offset,
                ScalarType out_dtype) {
  check_dtype(call, "q", q.scalar_type(), kCodeTypes);
  check_dtype(call, "out_dtype", out_dtype, kFloatTypes);
  check_operands(call, q, q.scalar_type(), scale, offset);
  const Tensor& output = call.result(q.sym_sizes(), out_dtype);
  if (!call.start()) return;
  const Elementwise operands(call, output);
  Job job = operands.job(out_dtype);
  job.producer = producers::DecodeStatic{operands.input(q), to_dtype(q.scalar_type()),
                                         operands.side_input(scale), as_zero_point(call, operands, offset)};
  job.sink = sinks::Store{operands.output()};
  call.run(job);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  const std::string operands = ", Tensor scale, Tensor? offset=None, ScalarType out_dtype=";
  define(library, {"quantize", "Tensor x" + operands + schema_default(at::kChar), {"q"}, boxed(quantize)});
  define(library,
         {"dequantize", "Tensor q" + operands + schema_default(at::kFloat), {"output"}, boxed(dequantize)});
}

}  // namespace quantops::binding
