// One AdamW step for many tensors.
#pragma once

#include "common/maths.h"

namespace dsops {

// The moments are in M, which is T or fp32.
template <class T, class M>
struct AdamWTensor {
  T* parameter;
  const T* gradient;
  M *mean, *square, *largest_square;  // the last is null without amsgrad
  const float* device_step;           // if null, `step` holds the count, this step included
  i64 step, size;
  i64 number;  // tells this parameter's random bits from the others'
};

struct AdamWSettings {
  const float* device_lr;  // if null, `lr` holds it
  // 1 - beta and its logarithm come from doubles, as beta itself is too close to 1 for a float.
  float lr, weight_decay, eps, rate1, rate2, log_beta1, log_beta2;
  bool maximize;
  bool stochastic;  // how what is stored in fp16 or bf16 is rounded
};

template <class T, class M>
struct AdamW {
  const AdamWTensor<T, M>* tensors;  // in the host's memory; none is empty
  i64 count;
  AdamWSettings settings;
};

template <class T, class M>
void run(const AdamW<T, M>&, const Call&);

// The step for the elements of one tensor.
struct AdamWStep {
  float rate1, rate2, eps, sign, decay, step_size, correction;
  // Torch's generator has no part in it, so that the replicas of a model round alike.
  u64 seed;

  template <class Tensor>
  DSOPS_FN AdamWStep(const AdamWSettings& given, const Tensor& tensor)
      : rate1(given.rate1), rate2(given.rate2), eps(given.eps), sign(given.maximize ? -1.f : 1.f) {
    const float lr = given.device_lr ? *given.device_lr : given.lr;
    const float step = tensor.device_step ? *tensor.device_step : float(tensor.step);
    seed = u64(tensor.number) << 32 | u32(step);
    decay = 1.f - lr * given.weight_decay;
    step_size = lr / -exp_minus_one(step * given.log_beta1);
    correction = 1.f / square_root(-exp_minus_one(step * given.log_beta2));
  }

  DSOPS_FN float mean(float old, float g) const { return old + rate1 * (sign * g - old); }
  DSOPS_FN float square(float old, float g) const { return (old - rate2 * old) + rate2 * g * g; }
  DSOPS_FN float largest(float old, float square) const { return old > square ? old : square; }
  DSOPS_FN float parameter(float old, float mean, float square) const {
    return old * decay - step_size * mean / (square_root(square) * correction + eps);
  }
};

// Whether arrays of this type are rounded stochastically, if the settings ask for that.
DSOPS_FN constexpr bool may_dither(const float*) { return false; }
DSOPS_FN constexpr bool may_dither(const fp16*) { return true; }
DSOPS_FN constexpr bool may_dither(const bf16*) { return true; }

// One of the two values of the array's type around x, with x as the mean if the low 16 bits of
// `noise` are random. Element i takes half-word i % 8 of Philox block i / 8.
DSOPS_FN float dithered(const float*, float x, u32) { return x; }

DSOPS_FN float dithered(const bf16*, float x, u32 noise) {
  const bool is_safe = magnitude(x) < from_bits(0x7f7f0000u);  // or it could become infinite
  return is_safe ? from_bits((to_bits(x) + (noise & 0xffffu)) & 0xffff0000u) : x;
}

DSOPS_FN float dithered(const fp16*, float x, u32 noise) {
  constexpr float kSmallestNormal = 1.f / 16384, kLargest = 65504.f;
  constexpr u32 kDroppedBits = 0x1fffu, kSignBit = 0x80000000u;
  // Subnormals are as far apart as the smallest normal numbers, so they are rounded among those.
  const float size = magnitude(x), shift = size < kSmallestNormal ? kSmallestNormal : 0.f;
  const u32 rounded = (to_bits(size + shift) + (noise & kDroppedBits)) & ~kDroppedBits;
  const u32 sign = to_bits(x) & kSignBit;
  return size < kLargest ? from_bits(sign | to_bits(from_bits(rounded) - shift)) : x;
}

}  // namespace dsops
