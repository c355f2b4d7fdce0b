// Scalar maths for both backends. The CPU forms have no branches or calls, so loops vectorise.
#pragma once

#include "common/base.h"
#if defined(__CUDACC__) || defined(__HIP__)
#include "gpu/vendor.cuh"
#endif

#if defined(DSOPS_DEVICE_PASS)
#define DSOPS_PER_BACKEND(gpu, cpu) gpu
#else
#define DSOPS_PER_BACKEND(gpu, cpu) cpu
#endif

namespace dsops {

#if !defined(DSOPS_DEVICE_PASS)
template <class To, class From>
inline To copy_bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}
#endif

DSOPS_FN u32 to_bits(float x) { return DSOPS_PER_BACKEND(__float_as_uint(x), copy_bits<u32>(x)); }
DSOPS_FN float from_bits(u32 x) {
  return DSOPS_PER_BACKEND(__uint_as_float(x), copy_bits<float>(x));
}
DSOPS_FN float infinity() { return from_bits(0x7f800000u); }
DSOPS_FN float not_a_number() { return from_bits(0x7fc00000u); }
DSOPS_FN float magnitude(float x) { return DSOPS_PER_BACKEND(fabsf(x), __builtin_fabsf(x)); }
DSOPS_FN float reciprocal(float x) { return DSOPS_PER_BACKEND(vendor::reciprocal(x), 1.f / x); }
DSOPS_FN float inverse_sqrt(float x) {
  return DSOPS_PER_BACKEND(rsqrtf(x), 1.f / __builtin_sqrtf(x));
}

DSOPS_FN float square_root(float x) { return DSOPS_PER_BACKEND(sqrtf(x), __builtin_sqrtf(x)); }
DSOPS_FN float logarithm(float x) { return DSOPS_PER_BACKEND(logf(x), __builtin_logf(x)); }
DSOPS_FN float exp_minus_one(float x) { return DSOPS_PER_BACKEND(expm1f(x), __builtin_expm1f(x)); }

DSOPS_FN u64 wide_product(u32 a, u32 b) {
  return DSOPS_PER_BACKEND(vendor::wide_product(a, b), u64(a) * b);
}

DSOPS_FN u64 high_product(u64 a, u64 b) {
  return DSOPS_PER_BACKEND(__umul64hi(a, b), u64(static_cast<unsigned __int128>(a) * b >> 64));
}

// Both give `bound` when x is NaN.
DSOPS_FN float at_least(float x, float bound) {
  return DSOPS_PER_BACKEND(fmaxf(x, bound), x > bound ? x : bound);
}
DSOPS_FN float at_most(float x, float bound) {
  return DSOPS_PER_BACKEND(fminf(x, bound), x < bound ? x : bound);
}

// Adding 1.5 * 2^23 rounds |x| < 2^22 to an integer, ties to even, and leaves that integer in the
// low bits of the sum in two's complement.
constexpr float kRounder = 12582912.f;

// e^x, flushed to 0 below 2^-126. NaN stays NaN.
DSOPS_FN float exponential(float x) {
  constexpr float kLog2E = 1.44269504089f;
#if defined(DSOPS_DEVICE_PASS)
  return vendor::exp2(x * kLog2E);
#else
  const float rounded = x * kLog2E + kRounder;
  const float n = rounded - kRounder;
  // ln 2 in two parts, the first short enough that its product with n is exact.
  const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  const float taylor = 1.f + r * (1.f + r * (0.5f + r * (1.f / 6 + r * tail)));
  const float y = taylor * from_bits((to_bits(rounded) + 127) << 23);
  return x < -87.3f ? 0.f : x > 88.3f ? infinity() : y;
#endif
}

DSOPS_FN float sigmoid(float x) { return reciprocal(1.f + exponential(-x)); }

DSOPS_FN float hyperbolic_tangent(float x) {
  const float s = x * x;  // near 0 the sigmoid would cancel
  const float series =
      1.f + s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
  const float elsewhere = 2.f * sigmoid(2.f * x) - 1.f;
  return s < 0.0625f ? x * series : elsewhere;
}

// The bf16 nearest to x, ties to even, in the low 16 bits.
DSOPS_FN u32 round_to_bf16(float x) {
  const u32 bits = to_bits(x);
  return x != x ? 0x7fc0u : (bits + 0x7fffu + ((bits >> 16) & 1)) >> 16;
}

// The same for fp16.
DSOPS_FN u32 round_to_fp16(float x) {
  const float size = magnitude(x);
  const u32 bits = to_bits(size);
  // Next to 0.5 a float's last bit is worth 2^-24, so this addition does the rounding.
  const u32 subnormal = to_bits(size + 0.5f) - to_bits(0.5f);
  const u32 normal = (bits - ((127 - 15) << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  const u32 finite = size < 0x1p-14f ? subnormal : normal;
  return (to_bits(x) >> 16 & 0x8000) | (x != x ? 0x7e00 : size >= 65520.f ? 0x7c00 : finite);
}

// The value of the fp16 in the low 16 bits.
DSOPS_FN float fp16_value(u32 bits) {
  const u32 sign = (bits & 0x8000) << 16, rest = bits & 0x7fff;
  const u32 subnormal = to_bits(float(int(rest)) * 0x1p-24f);
  const u32 rebiased = (rest << 13) + ((rest >= 0x7c00 ? 255 - 31 : 127 - 15) << 23);
  return from_bits(sign | (rest < 0x400 ? subnormal : rebiased));
}

}  // namespace dsops
