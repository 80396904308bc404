// Quantizing and dequantizing with scales that the caller gives.
#include "torch/checks.h"
#include "torch/sinks.h"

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

Broadcast as_offset(Call& call, const Tensor* offset, c10::IntArrayRef shape) {
  if (offset == nullptr) return {};
  const ScalarType dtype = offset->scalar_type();
  const bool is_readable = dtype == at::kInt || dtype == at::kChar || dtype == at::kByte;
  return as_broadcast(call, is_readable ? *offset : call.keep(offset->to(at::kFloat)), shape);
}

void quantize(Call& call, const Tensor& x, const Tensor& scale, const Tensor* offset, ScalarType out_dtype) {
  check_floats(call, "x", x, 0);
  check_dtype(call, "out_dtype", out_dtype, kCodeTypes);
  check_operands(call, x, out_dtype, scale, offset);
  const Tensor& q = call.result(x.sym_sizes(), out_dtype);
  if (!call.start()) return;
  Source source = source_of(call, x);
  const StaticQuantization job = {to_dtype(out_dtype), as_rows(call, q, Access::kWrite),
                                  as_broadcast(call, scale, x.sizes()), as_offset(call, offset, x.sizes())};
  join_rows(source, job.codes, source.cols, job.scale, job.offset);
  call.backend().quantize_static(source, job, call);
}

void dequantize(Call& call, const Tensor& q, const Tensor& scale, const Tensor* offset,
                ScalarType out_dtype) {
  check_dtype(call, "q", q.scalar_type(), kCodeTypes);
  check_dtype(call, "out_dtype", out_dtype, kFloatTypes);
  check_operands(call, q, q.scalar_type(), scale, offset);
  const StoreSink sink(call, q.sym_sizes(), out_dtype, InPlace::kNo);
  if (!call.start()) return;
  Source source = source_of(call, q);
  source.producer = Producer::kDequantizeStatic;
  source.element = std::exchange(source.dtype, to_dtype(out_dtype));
  source.factor = as_broadcast(call, scale, q.sizes());
  source.offset = as_offset(call, offset, q.sizes());
  sink.run(source);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  const std::string operands = ", Tensor scale, Tensor? offset=None, ScalarType out_dtype=";
  define(library, {"quantize", "Tensor x" + operands + schema_default(at::kChar), {"q"}, boxed(quantize)});
  define(library,
         {"dequantize", "Tensor q" + operands + schema_default(at::kFloat), {"output"}, boxed(dequantize)});
}

}  // namespace quantops::binding
