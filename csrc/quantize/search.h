// Chooses a group's scale by trying several ranges, for weights.
//
// Clipping a group's extremes gives its other values finer steps. For each range, the scale is
// fitted to the codes by least squares and rounded as it will be stored, and then the error is
// measured. All ranges are tried in the same passes, as the lanes of a vector.
#pragma once

#include "quantize/op.h"

namespace dsops {

template <class T>
struct Search {
  Rows<T> x;
  Rows<float> importance;  // what the square of each element's error counts; may be null
  u8* data;
  Scales scale;
  float* offset;  // null for symmetric
  Layout layout;

  // Checkpoints with scales of 16 bits have zero points: offsets that are whole steps.
  DSOPS_FN bool has_free_offset() const { return offset && scale.dtype == Scales::kFp32; }
};

template <class T>
void run(const Search<T>&, const Call&);

constexpr int kRanges = 16;

template <class Body>
DSOPS_FN void for_each_range(Body body) {
#if defined(DSOPS_DEVICE_PASS)
#pragma unroll
#elif !defined(__CUDACC__) && !defined(__HIP__)
  asm volatile("");  // or GCC fuses two rounds of a loop around this one, and vectorises neither
#pragma omp simd
#endif
  for (int range = 0; range < kRanges; ++range) body(range);
}

// How far beyond the lowest code a symmetric group's extreme value is put: -1.5 to 1.5 steps in
// quarters, and then 2, 3 and 4.
DSOPS_FN float steps_clipped(int range) {
  return range <= 12 ? 0.25f * float(range) - 1.5f : float(range - 11);
}

DSOPS_FN float inverse_or_zero(float x) { return x == 0.f ? 0.f : 1.f / x; }

struct CodeRange {
  float lowest, highest;

  DSOPS_FN float nearest(float steps) const {
    return at_most(at_least(steps, lowest), highest) + kRounder - kRounder;
  }
};

// Quantizes a group whose elements are x(i). `importance` points to the group's, or is null.
template <class T, class Values>
DSOPS_FN void search_group(const Search<T>& op, i64 index, Values x, const float* importance) {
  const Group group = op.layout.group(index);
  const CodeRange codes = op.layout.bits == 8 ? CodeRange{-128.f, 127.f} : CodeRange{-8.f, 7.f};
  const bool is_free = op.has_free_offset();

  // The values are moved and scaled into [-1, 1], so that no product overflows.
  float low = is_free ? x(0) : 0.f, high = low, nan_unless_finite = 0.f;
  for (i64 i = 0; i < group.size; ++i) {
    low = at_most(x(i), low), high = at_least(x(i), high), nan_unless_finite += x(i) * 0.f;
  }
  const float origin = is_free ? 0.5f * low + 0.5f * high : 0.f;
  const float reach = at_least(origin - low, high - origin);
  const float shrink = reach < 1.17549435e-38f ? 0.f : 1.f / reach;
  const auto value = [&](i64 i) { return (x(i) - origin) * shrink; };
  low = (low - origin) * shrink, high = (high - origin) * shrink;

  // With nothing to go by and plain squares, models lose too much of their largest weights.
  float squares = 0.f;
  for (i64 i = 0; !importance && i < group.size; ++i) squares += value(i) * value(i);
  const float rms = square_root(squares / float(group.size));
  const auto weight = [&](i64 i) { return importance ? importance[i] : magnitude(value(i)) + rms; };

  // A value is (code - zero) * step.
  float step[kRanges], inverse[kRanges], zero[kRanges] = {};
  if (op.offset) {
    for_each_range([&](int r) {  // each end is clipped by 0, 0.4, 0.8 or 1.2 steps
      const float below = 0.4f * float(r >> 2), above = 0.4f * float(r & 3);
      step[r] = (high - low) / (codes.highest - codes.lowest + below + above);
      zero[r] = codes.lowest - below - low * inverse_or_zero(step[r]);
      zero[r] = is_free ? zero[r] : codes.nearest(zero[r]);
    });
  } else {  // there is one more code below 0 than above, and the step's sign gives it to the
            // extreme
    const float extreme = high > -low ? high : low;
    for_each_range([&](int r) { step[r] = extreme / (codes.lowest - steps_clipped(r)); });
  }
  for_each_range([&](int r) { inverse[r] = inverse_or_zero(step[r]); });
  const auto steps_of = [&](float v, int r) {
    return codes.nearest(v * inverse[r] + zero[r]) - zero[r];
  };

  if (is_free) {
    float misses[kRanges] = {}, weights = 0.f;
    for (i64 i = 0; i < group.size; ++i) {
      const float v = value(i), w = weight(i);
      for_each_range([&](int r) { misses[r] += w * (steps_of(v, r) - v * inverse[r]); });
      weights += w;
    }
    for_each_range([&](int r) { zero[r] += misses[r] * inverse_or_zero(weights); });
  }

  float products[kRanges] = {}, norms[kRanges] = {};
  for (i64 i = 0; i < group.size; ++i) {
    const float v = value(i), w = weight(i);
    for_each_range([&](int r) {
      const float steps = steps_of(v, r);
      products[r] += w * steps * v, norms[r] += w * steps * steps;
    });
  }
  float scale[kRanges];
  for_each_range([&](int r) {
    scale[r] = op.scale.rounded((norms[r] > 0.f ? products[r] / norms[r] : step[r]) * reach);
    step[r] = scale[r] * shrink;
    inverse[r] = inverse_or_zero(step[r]);
  });

  float errors[kRanges] = {};
  for (i64 i = 0; i < group.size; ++i) {
    const float v = value(i), w = weight(i);
    for_each_range([&](int r) {
      const float miss = steps_of(v, r) * step[r] - v;
      errors[r] += w * miss * miss;
    });
  }
  float least_error = errors[0], best_scale = scale[0], best_zero = zero[0];
#if defined(DSOPS_DEVICE_PASS)
#pragma unroll
#endif
  for (int r = 1; r < kRanges; ++r) {
    if (errors[r] < least_error)
      least_error = errors[r], best_scale = scale[r], best_zero = zero[r];
  }

  best_scale += nan_unless_finite;
  op.scale.store(index, best_scale);
  if (op.offset) op.offset[index] = origin - best_zero * best_scale;
  const float best_inverse = inverse_or_zero(best_scale * shrink);
  const auto code = [&](i64 i) {
    return u32(int(codes.nearest(value(i) * best_inverse + best_zero)));
  };
  u8* const data = op.data + group.byte;
  if (op.layout.bits == 8) {
    for (i64 i = 0; i < group.size; ++i) data[i] = u8(code(i));
    return;
  }
  for (i64 i = 0; i < group.size / 2; ++i) data[i] = u8((code(2 * i) & 15) | code(2 * i + 1) << 4);
  if (group.size % 2) data[group.size / 2] = code(group.size - 1) & 15;
}

}  // namespace dsops
