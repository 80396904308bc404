// The activations' backward pass.
#include "cpu/loops/convert.h"
#include "cpu/loops/parallel.h"
#include "cpu/loops/vectors.h"
#include "quantops/derivatives.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

constexpr int64_t kRunWidth = 16 * kBlock;

template <class Type, class Function>
void plain_run(const ActivationBackward& pass, Run run) {
  const auto in = [&](const Rows& rows) { return Stream<Type>(rows.at(run.row), run.begin); };
  map_vectors(
      run.end - run.begin,
      [x = in(pass.x), gradients = in(pass.gradient)](int64_t i, auto lanes) {
        const Floats values = x.read(i, lanes), gradient = gradients.read(i, lanes);
        return from_lanes<Floats>(
            [&](int lane) { return Function::differentiate(values[lane], gradient[lane]).to_x; });
      },
      [to_x = in(pass.to_x)](int64_t i, auto lanes, Floats values) { to_x.write(i, lanes, values); });
}

// Calls sink(index, lanes, to_gate, to_up) on each vector.
template <class Function, class Halves, class Gradients, class Sink>
void emit_gated(Halves gates, Halves ups, Gradients gradients, float limit, int64_t count, Sink sink) {
  for_each_vector(count, [=](int64_t i, auto lanes) {
    const Floats gate = gates.read(i, lanes), up = ups.read(i, lanes), gradient = gradients.read(i, lanes);
    float to_up[kLanes];
    const Floats to_gate = from_lanes<Floats>([&](int lane) {
      const GatedGradients found = differentiate_gated<Function>(gate[lane], up[lane], limit, gradient[lane]);
      to_up[lane] = found.to_up;
      return found.to_gate;
    });
    sink(i, lanes, to_gate, __builtin_bit_cast(Floats, to_up));
  });
}

template <class Type, class Function>
void apart_run(const ActivationBackward& pass, Run run) {
  const auto in = [&](const Rows& rows) { return Stream<Type>(rows.at(run.row), run.begin); };
  const bool wants_x = pass.to_x.data != nullptr, wants_up = pass.to_up.data != nullptr;
  emit_gated<Function>(
      in(pass.x), in(pass.up), in(pass.gradient), pass.limit, run.end - run.begin,
      [=, to_x = in(wants_x ? pass.to_x : pass.to_up), to_up = in(wants_up ? pass.to_up : pass.to_x)](
          int64_t i, auto lanes, Floats of_gate, Floats of_up) {
        if (wants_x) to_x.write(i, lanes, of_gate);
        if (wants_up) to_up.write(i, lanes, of_up);
      });
}

template <class Type, class Function>
void interleaved_run(const ActivationBackward& pass, Run run) {
  for_each_block(run, [&](int64_t col, int64_t count) {
    alignas(Block) float pairs[2 * kBlock];
    Block gates, ups;
    widen(Type::kId, pass.x.at(run.row), 2 * col, 2 * count, pairs);
    for (int64_t i = 0; i < count; ++i) gates[i] = pairs[2 * i], ups[i] = pairs[2 * i + 1];
    emit_gated<Function>(Stream<F32>(reinterpret_cast<char*>(gates), 0),
                         Stream<F32>(reinterpret_cast<char*>(ups), 0),
                         Stream<Type>(pass.gradient.at(run.row), col), pass.limit, count,
                         [&](int64_t i, auto lanes, Floats of_gate, Floats of_up) {
                           save(gates + i, lanes, of_gate);
                           save(ups + i, lanes, of_up);
                         });
    for (int64_t i = 0; i < count; ++i) pairs[2 * i] = gates[i], pairs[2 * i + 1] = ups[i];
    narrow(Type::kId, pairs, 2 * count, pass.to_x.at(run.row), 2 * col);
  });
}

void clear_run(const ActivationBackward& pass, Run run) {
  const int size = bytes_of(pass.dtype) * (pass.layout == UpLayout::kInterleaved ? 2 : 1);
  for (const Rows* rows : {&pass.to_x, &pass.to_up}) {
    if (rows->data != nullptr)
      std::memset(rows->at(run.row) + run.begin * size, 0, (run.end - run.begin) * size);
  }
}

using Loop = void (*)(const ActivationBackward&, Run);

template <class Type>
Loop loop_for(const ActivationBackward& pass) {
  Loop loop = nullptr;
  if (pass.layout == UpLayout::kNone)
    select(derivatives::Plain{}, pass.function,
           [&]<class Function>(Function) { loop = plain_run<Type, Function>; });
  else if (pass.layout == UpLayout::kApart)
    select(derivatives::Gated{}, pass.function,
           [&]<class Function>(Function) { loop = apart_run<Type, Function>; });
  else
    select(derivatives::Interleaved{}, pass.function,
           [&]<class Function>(Function) { loop = interleaved_run<Type, Function>; });
  return loop;
}

}  // namespace

void backpropagate(const ActivationBackward& pass, Runtime& runtime) {
  Loop loop = nullptr;
  select(FloatTypes{}, pass.dtype, [&]<class Type>(Type) { loop = loop_for<Type>(pass); });
  const auto worker = [&](Run run) {
    (pass.skipped != nullptr && pass.skipped[run.row] ? clear_run : loop)(pass, run);
  };
  for_each_run(runtime, pass, kRunWidth, [&] { return worker; });
}

}  // namespace quantops::cpu::QUANTOPS_ISA
