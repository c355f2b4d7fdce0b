// The activations that several ops share.
#pragma once

#include "common/maths.h"

namespace dsops {

// GELU is x * cdf(x). `density` is the derivative of that cdf.
struct Normal {
  float cdf, density;
};

DSOPS_FN Normal tanh_normal(float x) {
  // (1 + tanh u) / 2 = sigmoid(2 u), with u = sqrt(2 / pi) * (x + 0.044715 x^3).
  constexpr float kLinear = 1.59576912161f, kCubic = kLinear * 0.044715f;
  const float square = at_most(x * x, 1e4f);  // the cdf is flat long before; avoids 0 * inf
  const float cdf = sigmoid(x * (kLinear + kCubic * square));
  return {cdf, cdf * (1.f - cdf) * (kLinear + 3.f * kCubic * square)};
}

DSOPS_FN Normal erf_normal(float x) {
  // Abramowitz and Stegun 26.2.17: the cdf within 7.5e-8.
  const float density = 0.398942280401f * exponential(-0.5f * x * x);
  const float t = reciprocal(1.f + 0.2316419f * magnitude(x));
  const float tail =
      density * t *
      (0.319381530f +
       t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  return {x < 0.f ? tail : 1.f - tail, density};
}

template <bool Erf>
DSOPS_FN Normal gelu_normal(float x) {
  return Erf ? erf_normal(x) : tanh_normal(x);
}

DSOPS_FN float silu(float x) { return x * sigmoid(x); }

enum Activation { kSilu, kGeluTanh, kGeluErf };

// An activation's value and derivative.
struct Activated {
  float value, slope;
};

DSOPS_FN Activated activate(int activation, float x) {
  if (activation == kSilu) {
    const float s = sigmoid(x);
    return {x * s, s * (1.f + x * (1.f - s))};
  }
  const Normal normal = activation == kGeluErf ? erf_normal(x) : tanh_normal(x);
  return {x * normal.cdf, normal.cdf + x * normal.density};
}

DSOPS_FN float gated(int activation, float gate, float up) {
  return activate(activation, gate).value * up;
}

struct GatedGradient {
  float dgate, dup, y;
};

DSOPS_FN GatedGradient gated_gradient(int activation, float gate, float up, float dy) {
  const Activated activated = activate(activation, gate);
  return {dy * up * activated.slope, dy * activated.value, activated.value * up};
}

}  // namespace dsops
