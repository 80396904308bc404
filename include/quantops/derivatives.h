// The activations' derivatives, for host and device. A gradient overflows only where the true one does.
#pragma once

#include "quantops/activations.h"

namespace quantops {

// f(x), and a gradient times f'(x).
struct Differentiated {
  float value, to_x;
};

namespace derivatives {

// Beyond this every slope is 0 or 1 in float32, and far beyond it the formulas would multiply Inf by 0.
// Clamped as integers, since g++ turns a float clamp into a string of blends.
QUANTOPS_INLINE float saturated(float x) {
  const auto from_below = static_cast<int32_t>(at_most(to_bits(x), to_bits(-128.0f)));
  const float bounded = from_bits(at_most(from_below, static_cast<int32_t>(to_bits(128.0f))));
  return x != x ? x : bounded;
}

QUANTOPS_INLINE float inverse_of(float value) {
#if defined(__CUDA_ARCH__)
  return approximate_inverse(value);
#else
  return 1.0f / value;
#endif
}

// 1 / (1 + 2^exponent), and one minus that without cancellation.
struct Logistic {
  QUANTOPS_INLINE explicit Logistic(float exponent) {
    const float power = approximate_exp2(exponent);
    value = inverse_of(1.0f + power);
    complement = from_bits(at_most(to_bits(power * value), to_bits(1.0f)));  // 1 for Inf times 0
  }

  float value, complement;
};

// For x * logistic(z), given -z * log2(e) and x * dz/dx.
QUANTOPS_INLINE Differentiated of_times_logistic(float x, float exponent, float growth, float gradient) {
  const Logistic logistic(exponent);
  return {x * logistic.value, gradient * (logistic.value * multiply_add(growth, logistic.complement, 1.0f))};
}

struct Silu : quantops::Silu {
  static QUANTOPS_INLINE Differentiated differentiate(float x, float gradient) {
    return of_times_logistic(x, x * float(-kLog2E), saturated(x), gradient);
  }
};

struct SwigluOai : quantops::SwigluOai {
  static QUANTOPS_INLINE Differentiated differentiate(float x, float gradient) {
    return of_times_logistic(x, x * float(-1.702 * kLog2E), saturated(x) * 1.702f, gradient);
  }
};

struct GeluTanh : quantops::GeluTanh {
  static QUANTOPS_INLINE Differentiated differentiate(float x, float gradient) {
    constexpr double kLinear = 2 * 0.7978845608028654, kCubic = kLinear * 0.044715;
    const float bounded = saturated(x), square = bounded * bounded;
    return of_times_logistic(
        x, bounded * multiply_add(square, float(-kLog2E * kCubic), float(-kLog2E * kLinear)),
        bounded * multiply_add(square, float(3 * kCubic), float(kLinear)), gradient);
  }
};

struct Gelu : quantops::Gelu {
  // The slope needs the normal density, so the tail is taken as a multiple of that: Abramowitz and Stegun's
  // 26.2.17, which is good to 7.5e-8.
  static QUANTOPS_INLINE Differentiated differentiate(float x, float gradient) {
    const float magnitude = __builtin_fabsf(saturated(x));
    const float density = 0.3989422804f * approximate_exp2(magnitude * magnitude * float(-0.5 * kLog2E));
    const float t = inverse_of(multiply_add(magnitude, 0.2316419f, 1.0f));
    float ratio = multiply_add(1.330274429f, t, -1.821255978f);
    ratio = multiply_add(ratio, t, 1.781477937f);
    ratio = multiply_add(ratio, t, -0.356563782f);
    ratio = multiply_add(ratio, t, 0.319381530f) * t;
    const float tail = density * ratio, left_slope = density * (ratio - magnitude);
    return {x * (x > 0.0f ? 1.0f - tail : tail), gradient * (x > 0.0f ? 1.0f - left_slope : left_slope)};
  }
};

struct Relu2 : quantops::Relu2 {
  static QUANTOPS_INLINE Differentiated differentiate(float x, float gradient) {
    const float positive = at_least(x, 0.0f);
    return {positive * positive, gradient * positive * 2.0f};
  }
};

struct Sigmoid : quantops::Sigmoid {
  static QUANTOPS_INLINE Differentiated differentiate(float x, float gradient) {
    const Logistic logistic(x * float(-kLog2E));
    const float value = x != x ? x : logistic.value;  // the host's exp2 loses a NaN
    return {value, gradient * (value * logistic.complement)};
  }
};

// Those that have backward kernels.
using Plain = List<Silu, Gelu, GeluTanh, Relu2, Sigmoid>;
using Gated = List<Silu, Gelu, GeluTanh, SwigluOai, Sigmoid>;
using Interleaved = List<SwigluOai>;

}  // namespace derivatives

struct GatedGradients {
  float to_gate, to_up;
};

// Without a limit, it is Inf.
template <class Function>
QUANTOPS_INLINE GatedGradients differentiate_gated(float gate, float up, float limit, float gradient) {
  float limited_gate = gate, limited_up = up;
  apply_limit(limited_gate, limited_up, limit);
  const Differentiated activated = Function::differentiate(limited_gate, gradient);
  // The factor comes last, since a slope of 0 must not meet a product that overflowed.
  const float to_gate = activated.to_x * Function::factor(limited_up), to_up = gradient * activated.value;
  return {gate > limit ? 0.0f : to_gate, __builtin_fabsf(up) > limit ? 0.0f : to_up};
}

}  // namespace quantops
