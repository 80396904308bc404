// Rotary position embeddings of queries and keys, with or without a norm over each head.
#include "binding/derivatives.h"
#include "binding/norm.h"
#include "binding/operands.h"
#include "binding/overlap.h"

namespace quantops::binding {
namespace {

struct Angles {
  static constexpr const char* kSchema =
      "Tensor cos, Tensor sin, Tensor? positions=None, bool interleaved=False";

  static Angles unbox(ArgumentReader& reader) {
    return {reader.next<const Tensor&>(), reader.next<const Tensor&>(), reader.next<const Tensor*>(),
            reader.next<bool>()};
  }

  const Tensor &cos, &sin;
  const Tensor* positions;
  bool is_interleaved;
};

void check_heads(const Call& call, const Tensor& q, const Tensor& k) {
  check_floats(call, "q", q, 2);
  check_dtype(call, "k", k.scalar_type(), {q.scalar_type()});
  Shape shape = shape_of(q);
  if (k.dim() == q.dim()) shape[q.dim() - 2] = k.sym_size(-2);
  check_shape(call, "k", k, shape);
}

void check_angles(const Call& call, const Tensor& q, const Angles& angles) {
  check_dims(call, "cos", angles.cos, 1);
  const SymInt pairs = angles.cos.sym_size(-1);
  if (!holds((2 * pairs).sym_le(q.sym_size(-1))))
    call.fail("expected cos to have at most half of q's ", q.sym_size(-1), " columns, got shape ",
              angles.cos.sym_sizes());
  check_dims(call, "sin", angles.sin, 1);
  if (!holds(angles.sin.sym_size(-1).sym_eq(pairs)))
    call.fail("expected cos and sin to have the same last size, got shapes ", angles.cos.sym_sizes(), " and ",
              angles.sin.sym_sizes());
  Shape shape(q.sym_sizes().begin(), q.sym_sizes().end() - 2);
  if (angles.positions != nullptr) {
    check_integers(call, "positions", *angles.positions);
    check_broadcasts(call, "positions", *angles.positions, shape);
    shape = {angles.cos.sym_size(0)};
  }
  shape.push_back(pairs);
  for (const auto& [name, table] : {std::pair("cos", &angles.cos), std::pair("sin", &angles.sin)}) {
    check_dtype(call, name, table->scalar_type(), {q.scalar_type(), at::kFloat});
    if (angles.positions != nullptr) check_shape(call, name, *table, shape);
    check_broadcasts(call, name, *table, shape);
  }
}

transforms::Rope as_rope(Call& call, const Tensor& q, const Angles& angles) {
  transforms::Rope rope;
  rope.pairs = angles.cos.size(-1);
  rope.is_interleaved = angles.is_interleaved;
  c10::DimVector shape(q.sizes().begin(), q.sizes().end() - 1);
  shape.back() = 1;
  if (angles.positions != nullptr) {
    rope.positions = as_broadcast(call, angles.positions->unsqueeze(-1), shape);
    rope.table_rows = angles.cos.size(0);
  }
  shape.back() = rope.pairs;
  const auto as_table = [&](const Tensor& table) {
    const Tensor& adjacent = table.stride(-1) == 1 ? table : dense(call, table, Access::kRead);
    Broadcast operand =
        as_broadcast(call, adjacent, angles.positions ? table.sizes() : c10::IntArrayRef(shape));
    operand.is_per_column = true;
    return operand;
  };
  rope.cos = as_table(angles.cos);
  rope.sin = as_table(angles.sin);
  return rope;
}

// `norms` are those of q and k, if they have any.
void rotate(Call& call, const Tensor& q, const Tensor& k, const Angles& angles, const Norm* norms) {
  check_angles(call, q, angles);
  const Tensor* inputs[] = {&q, &k};
  const Tensor* outputs[] = {&call.result(q.sym_sizes(), q.scalar_type(), InPlace::kOwnInput),
                             &call.result(k.sym_sizes(), k.scalar_type(), InPlace::kOwnInput)};
  if (!call.start()) return;
  const transforms::Rope rope = as_rope(call, q, angles);
  c10::SmallVector<Job, 2> jobs;
  for (int i = 0; i < 2; ++i) {
    const Tensor& x = *inputs[i];
    if (x.numel() == 0) continue;
    Job& job = jobs.emplace_back(norms ? job_over(x) : load_of(call, x));
    if (norms) norms[i].produce(call, job, x);
    job.rope.emplace(rope).heads = x.size(-2);
    job.sink = sinks::Store{as_rows(call, *outputs[i], Access::kWrite)};
  }
  if (jobs.size() == 2) jobs[0].twin = &jobs[1];
  call.run(jobs[0]);
}

void rope(Call& call, const Tensor& q, const Tensor& k, Angles angles) {
  check_heads(call, q, k);
  rotate(call, q, k, angles, nullptr);
}

void qk_norm_rope(Call& call, const Tensor& q, const Tensor& k, const Tensor& q_weight,
                  const Tensor& k_weight, double eps, Angles angles, double weight_offset) {
  check_heads(call, q, k);
  const NormOptions options = {.weight_offset = weight_offset};
  const Norm norms[] = {{call, "q", q, "q_weight", &q_weight, eps, options, false},
                        {call, "k", k, "k_weight", &k_weight, eps, options, false}};
  rotate(call, q, k, angles, norms);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(quantops, library) {
  define(library, {"rope",
                   c10::str("Tensor q, Tensor k, ", Angles::kSchema),
                   {"q_out", "k_out"},
                   boxed(rope),
                   rope_derivative});
  define(library, {"qk_norm_rope",
                   c10::str("Tensor q, Tensor k, Tensor q_weight, Tensor k_weight, float eps, ",
                            Angles::kSchema, ", float weight_offset=0."),
                   {"q_out", "k_out"},
                   boxed(qk_norm_rope),
                   rope_derivative});
}

}  // namespace quantops::binding
