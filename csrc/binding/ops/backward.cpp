// The operators that derivatives/ calls. They are no part of the interface, so they have a namespace of their
// own. A gradient that is not wanted is returned with no elements.
#include "binding/derivatives.h"
#include "binding/norm.h"
#include "binding/operands.h"
#include "quantops/derivatives.h"

namespace quantops::binding {
namespace {

void check_like(const Call& call, std::string_view name, const Tensor* tensor, c10::SymIntArrayRef shape,
                ScalarType dtype) {
  if (tensor == nullptr) return;
  check_dtype(call, name, tensor->scalar_type(), {dtype});
  check_shape(call, name, *tensor, shape);
}

// Declares the next result, as the gradient of `tensor`. Null if it is not wanted.
const Tensor* gradient_of(Call& call, std::string_view name, const Tensor* tensor, bool is_wanted) {
  if (is_wanted && tensor == nullptr)
    call.fail("expected ", name, " to be a tensor, as its gradient is wanted, got None");
  if (is_wanted) return &call.result(tensor->sym_sizes(), tensor->scalar_type());
  call.result({0}, at::kFloat);
  return nullptr;
}

// The gradient of a sum or a mean repeats one value. Of rows that repeat, only one is copied.
Rows rows_to_read(Call& call, const Tensor* tensor) {
  if (tensor == nullptr) return {};
  if (tensor->dim() == 0 || tensor->stride(-1) == 1) return as_rows(call, *tensor, Access::kRead);
  Tensor distinct = *tensor;
  for (int64_t dim = 0; dim + 1 < tensor->dim(); ++dim) {
    if (tensor->stride(dim) == 0) distinct = distinct.narrow(dim, 0, 1);
  }
  return as_rows(call, dense(call, distinct, Access::kRead).expand(tensor->sizes()), Access::kRead);
}

Rows rows_to_write(Call& call, const Tensor* result) {
  return result != nullptr ? as_rows(call, *result, Access::kWrite) : Rows{};
}

// Where all rows are adjacent they are one row, whose width does not matter for alignment.
void merge_adjacent_rows(ActivationBackward& pass) {
  const int64_t row_bytes = pass.cols * bytes_of(pass.dtype),
                spread = pass.layout == UpLayout::kInterleaved ? 2 : 1;
  Rows* operands[] = {&pass.x, &pass.to_x, &pass.up, &pass.to_up, &pass.gradient};
  for (const Rows* rows : operands) {
    const int64_t adjacent = rows == &pass.gradient ? row_bytes : spread * row_bytes;
    if (rows->data != nullptr && !(rows->is_dense() && rows->stride == adjacent)) return;
  }
  for (Rows* rows : operands) rows->stride = 0;
  pass.cols *= std::exchange(pass.rows, 1);
}

ActivationBackward pass_over(Call& call, const Tensor& x, const Tensor& gradient, Activation function) {
  const Job values = job_over(gradient);
  return {.dtype = values.dtype,
          .rows = values.rows,
          .cols = values.cols,
          .function = function,
          .x = rows_to_read(call, &x),
          .gradient = rows_to_read(call, &gradient)};
}

void act_backward(Call& call, const Tensor& x, const Tensor& gradient, std::string_view name) {
  check_floats(call, "x", x, 0);
  check_like(call, "gradient", &gradient, x.sym_sizes(), x.scalar_type());
  const Activation function = checked_name(call, "activation", name, derivatives::Plain{});
  const Tensor* to_x = gradient_of(call, "x", &x, true);
  if (!call.start()) return;
  ActivationBackward pass = pass_over(call, x, gradient, function);
  pass.to_x = rows_to_write(call, to_x);
  merge_adjacent_rows(pass);
  call.run(pass);
}

void act_and_mul_backward(Call& call, const Tensor& x, const Tensor* up, const Tensor& gradient,
                          const Tensor* skipped, std::string_view name, std::optional<double> limit,
                          bool wants_x, bool wants_up) {
  check_floats(call, "x", x, 1);
  if (up == nullptr) check_width_multiple(call, "x", x.sym_size(-1), 2);
  check_like(call, "up", up, x.sym_sizes(), x.scalar_type());
  check_like(call, "gradient", &gradient, up ? shape_of(x) : with_last(x.sym_sizes(), x.sym_size(-1) / 2),
             x.scalar_type());
  check_like(call, "skipped", skipped, with_last(x.sym_sizes(), 1), at::kBool);
  const Activation function = checked_name(call, "activation", name, derivatives::Gated{});
  const float bound = limit ? checked_non_negative(call, "limit", *limit) : kInfinity;
  const Tensor *to_x = gradient_of(call, "x", &x, wants_x), *to_up = gradient_of(call, "up", up, wants_up);
  if (!call.start()) return;

  ActivationBackward pass = pass_over(call, x, gradient, function);
  pass.layout = up == nullptr && function == SwigluOai::kId ? UpLayout::kInterleaved : UpLayout::kApart;
  pass.limit = bound;
  pass.up = rows_to_read(call, up);
  pass.to_x = rows_to_write(call, to_x);
  pass.to_up = rows_to_write(call, to_up);
  if (up == nullptr && pass.layout == UpLayout::kApart) {
    pass.up = pass.x, pass.to_up = pass.to_x;
    for (Rows* second_half : {&pass.up, &pass.to_up}) second_half->data += pass.cols * x.element_size();
  }
  if (skipped != nullptr)
    pass.skipped = dense(call, *skipped, Access::kRead).const_data_ptr<bool>();
  else
    merge_adjacent_rows(pass);
  call.run(pass);
}

ColumnSums as_column_sums(const Tensor* result) {
  if (result == nullptr) return {};
  return {static_cast<char*>(result->mutable_data_ptr()), to_dtype(result->scalar_type())};
}

void norm_backward(Call& call, const Tensor& x, const Tensor* residual, const Tensor& gradient,
                   const Tensor* sum_gradient, const Tensor* weight, const Tensor* bias, double eps,
                   double weight_offset, bool centers, bool wants_x, bool wants_residual, bool wants_weight,
                   bool wants_bias) {
  const Norm checked(call, "x", x, "weight", weight, eps, {.bias = bias, .weight_offset = weight_offset},
                     centers);
  const ScalarType sum_dtype = (residual ? *residual : x).scalar_type();
  check_dtype(call, "residual", sum_dtype, {x.scalar_type(), at::kFloat});
  check_like(call, "residual", residual, x.sym_sizes(), sum_dtype);
  check_like(call, "gradient", &gradient, x.sym_sizes(), x.scalar_type());
  check_like(call, "sum_gradient", sum_gradient, x.sym_sizes(), sum_dtype);
  if (sum_gradient != nullptr && residual == nullptr)
    call.fail("expected residual to be a tensor with sum_gradient, got None");
  const Tensor* to_x = gradient_of(call, "x", &x, wants_x);
  const Tensor* to_residual = gradient_of(call, "residual", residual, wants_residual);
  const Tensor* to_weight = gradient_of(call, "weight", weight, wants_weight);
  const Tensor* to_bias = gradient_of(call, "bias", bias, wants_bias);
  if (!call.start()) return;
  if (x.numel() == 0) {
    for (const Tensor* sums : {to_weight, to_bias}) {
      if (sums != nullptr) sums->zero_();
    }
    return;
  }
  call.run(NormBackward{.dtype = to_dtype(x.scalar_type()),
                        .sum_dtype = to_dtype(sum_dtype),
                        .rows = x.numel() / x.size(-1),
                        .cols = x.size(-1),
                        .eps = to_float32(eps),
                        .weight_offset = to_float32(weight_offset),
                        .centers = centers,
                        .weight = weight ? as_one_row(call, *weight) : Broadcast{},
                        .x = rows_to_read(call, &x),
                        .gradient = rows_to_read(call, &gradient),
                        .residual = rows_to_read(call, residual),
                        .sum_gradient = rows_to_read(call, sum_gradient),
                        .to_x = rows_to_write(call, to_x),
                        .to_residual = rows_to_write(call, to_residual),
                        .to_weight = as_column_sums(to_weight),
                        .to_bias = as_column_sums(to_bias)});
}

// Only a traced backward pass that is differentiated again comes here.
void refuse_derivative(Backward&) {
  TORCH_CHECK(
      false, "quantops: a backward kernel has no derivative. Take the first gradient with create_graph=True");
}

Operator backward_operator(const char* name, const char* parameters, std::vector<const char*> results,
                           Body body) {
  return {name, parameters, std::move(results), std::move(body), refuse_derivative, /*has_out_form=*/false};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops_backward, library) {
  define(library, backward_operator("act", "Tensor x, Tensor gradient, str activation", {"to_x"},
                                    boxed(act_backward)));
  define(library, backward_operator("act_and_mul",
                                    "Tensor x, Tensor? up, Tensor gradient, Tensor? skipped, str activation, "
                                    "float? limit, bool wants_x, bool wants_up",
                                    {"to_x", "to_up"}, boxed(act_and_mul_backward)));
  define(library,
         backward_operator("norm",
                           "Tensor x, Tensor? residual, Tensor gradient, Tensor? sum_gradient, "
                           "Tensor? weight, Tensor? bias, float eps, float weight_offset, bool centers, "
                           "bool wants_x, bool wants_residual, bool wants_weight, bool wants_bias",
                           {"to_x", "to_residual", "to_weight", "to_bias"}, boxed(norm_backward)));
}

}  // namespace quantops::binding
