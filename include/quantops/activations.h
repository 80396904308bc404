// Activation functions. Each is a factor in [0, 1] whose absolute error is under 2^-20, or x times one.
#pragma once

#include "quantops/bits.h"
#include "quantops/type_list.h"

namespace quantops {

// The host has no fused form, so that every CPU instruction set gives the same bytes.
QUANTOPS_INLINE float multiply_add(float a, float b, float c) {
#if defined(__CUDA_ARCH__)
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// Relative error under 2^-22. Gives 0 in place of subnormal results.
QUANTOPS_INLINE float approximate_exp2(float x) {
#if defined(__CUDA_ARCH__)
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves the biased exponent in the sum's low bits
  // Clamped as integers, since g++ turns a float clamp into a string of blends. That loses a NaN, but callers
  // multiply the result by the input that it came from.
  const auto from_below = static_cast<int32_t>(at_most(to_bits(x), to_bits(-127.0f)));
  x = from_bits(at_most(from_below, static_cast<int32_t>(to_bits(128.0f))));
  const float rounded = x + kRounder;
  const float fraction = x - (rounded - kRounder);
  float power = 0.00132647296f;  // minimax on [-0.5, 0.5]
  power = power * fraction + 0.00967151299f;
  power = power * fraction + 0.0555073358f;
  power = power * fraction + 0.240222424f;
  power = power * fraction + 0.693147004f;
  return (power * fraction + 1.0f) * from_bits(to_bits(rounded) << 23);
#endif
}

// x / (1 + 2^exponent)
QUANTOPS_INLINE float times_logistic(float x, float exponent) {
  const float denominator = 1.0f + approximate_exp2(exponent);
#if defined(__CUDA_ARCH__)
  return x * approximate_inverse(denominator);
#else
  return x / denominator;
#endif
}

inline constexpr double kLog2E = 1.4426950408889634;

enum class Activation : uint8_t { kSilu, kGelu, kGeluTanh, kRelu2, kSwigluOai, kSwigluOaiApart, kSigmoid };

// How a gated activation finds its second operand. The default is the second half of the row.
struct HalvesGating {
  static constexpr bool kInterleaved = false;
  static QUANTOPS_INLINE constexpr float factor(float up) { return up; }
};

// Short chunks are padded with zeros. Unless a function declares that it keeps them, they are zeroed again.
template <class Function>
concept KeepsZero = Function::kKeepsZero;

struct Silu : HalvesGating {
  static constexpr Activation kId = Activation::kSilu;
  static constexpr const char* kName = "silu";
  static constexpr bool kKeepsZero = true;
  static QUANTOPS_INLINE float apply(float x) { return times_logistic(x, x * float(-kLog2E)); }
};

struct Gelu : HalvesGating {
  static constexpr Activation kId = Activation::kGelu;
  static constexpr const char* kName = "gelu";
  static constexpr bool kKeepsZero = true;

  // A minimax fit of log2 of the normal distribution's tail, good to 3.3e-7 in the tail itself.
  // It falls for ever, so large inputs need no clamp.
  static QUANTOPS_INLINE float apply(float x) {
    const float magnitude = __builtin_fabsf(x);
    float exponent = multiply_add(-0.00052044855f, magnitude, 0.00739746401f);
    exponent = multiply_add(exponent, magnitude, -0.0525611676f);
    exponent = multiply_add(exponent, magnitude, -0.459254712f);
    exponent = multiply_add(exponent, magnitude, -1.15109134f);
    exponent = multiply_add(exponent, magnitude, -1.0f);
    return multiply_add(-magnitude, approximate_exp2(exponent), x > 0.0f ? x : 0.0f);
  }
};

// (1 + tanh z) / 2 is the logistic function of 2z, and the hardware's tanh is too coarse.
struct GeluTanh : HalvesGating {
  static constexpr Activation kId = Activation::kGeluTanh;
  static constexpr const char* kName = "gelu_tanh";
  static constexpr bool kKeepsZero = true;

  static QUANTOPS_INLINE float apply(float x) {
    constexpr double kLinear = -2 * 0.7978845608028654 * kLog2E;
    return times_logistic(x, x * multiply_add(x * x, float(kLinear * 0.044715), float(kLinear)));
  }
};

struct Relu2 {
  static constexpr Activation kId = Activation::kRelu2;
  static constexpr const char* kName = "relu2";
  static constexpr bool kKeepsZero = true;

  static QUANTOPS_INLINE float apply(float x) {
    const float positive = at_least(x, 0.0f);
    return positive * positive;
  }
};

struct Sigmoid : HalvesGating {
  static constexpr Activation kId = Activation::kSigmoid;
  static constexpr const char* kName = "sigmoid";

  static QUANTOPS_INLINE float apply(float x) {
#if defined(__CUDA_ARCH__)
    return approximate_inverse(1.0f + approximate_exp2(x * float(-kLog2E)));
#else
    return times_logistic(x != x ? x : 1.0f, x * float(-kLog2E));  // the host's exp2 loses a NaN
#endif
  }
};

// gpt-oss: gates in even columns, `up` in odd ones.
struct SwigluOai {
  static constexpr Activation kId = Activation::kSwigluOai;
  static constexpr const char* kName = "swiglu_oai";
  static constexpr bool kKeepsZero = true, kInterleaved = true;
  static QUANTOPS_INLINE float apply(float x) { return times_logistic(x, x * float(-1.702 * kLog2E)); }
  static QUANTOPS_INLINE constexpr float factor(float up) { return up + 1.0f; }
};

// The same with `up` in a tensor of its own.
struct SwigluOaiApart : SwigluOai {
  static constexpr Activation kId = Activation::kSwigluOaiApart;
  static constexpr bool kInterleaved = false;
};

using Activations = List<Silu, Gelu, GeluTanh, Relu2, Sigmoid>;
using GatedActivations = List<Silu, Gelu, GeluTanh, SwigluOai, Sigmoid>;
// Those that can gate a norm's output.
using OutputActivations = List<Silu, Sigmoid>;

// Whether a gated activation is a plain one times `up`, so that the plain one can be rounded first.
template <class Function>
concept IsPlainProduct = std::is_base_of_v<HalvesGating, Function>;

template <class... Named>
List<Named..., SwigluOaiApart> with_unnamed_gatings(List<Named...>);
using AllGatings = decltype(with_unnamed_gatings(GatedActivations{}));

QUANTOPS_INLINE void apply_limit(float& gate, float& up, float limit) {
  gate = at_most(gate, limit);
  up = clamp(up, -limit, limit);
}

template <class Function>
QUANTOPS_INLINE float apply_gated(float gate, float up) {
  return Function::apply(gate) * Function::factor(up);
}

}  // namespace quantops
