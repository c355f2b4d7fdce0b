// Layer norm (center = true) and RMS norm, of x or of x + residual.
#pragma once

#include "common/rows.h"

namespace dsops {

// What multiplies a column is its entry plus `offset`, or with no table just 1.
struct Weight {
  Table table;
  float offset;
};

template <class T>
struct Norm {
  Rows<T> x, residual;  // the residual may be absent
  Weight weight;
  Table bias;    // may be null
  T *y, *total;  // total = x + residual, when there is a residual
  i64 rows, width;
  float eps;
  bool center;
};

// The gradient of a Table, in its dtype.
struct ColumnSums {
  void* data;  // may be null
  bool is_fp32;
};

// Recomputes the statistics from x, which it has to read anyway.
template <class T>
struct NormBackward {
  Rows<T> x, dy, dtotal;  // dtotal may be absent
  Weight weight;
  T* dx;
  ColumnSums dweight, dbias;
  float* partial;  // [parts, 2, width]: scratch for those sums over a fixed share of the rows each
  float* terms;    // [rows, 6]: scratch for RowTerms
  i64 parts, rows, width;
  float eps;
  bool center;
};

template <class T>
void run(const Norm<T>&, const Call&);
template <class T>
void run(const NormBackward<T>&, const Call&);

// A row's statistics, from sums of d = x - guess, where guess is near the mean (0 for RMS norm).
// The mean of d is that guess's error: correcting it keeps a constant row at 0.
struct Moments {
  float drift, mean, rstd;

  template <class Op>
  DSOPS_FN Moments(const Op& op, float guess, float sum_d, float sum_dd) {
    const float per_element = reciprocal(float(op.width));
    drift = op.center ? sum_d * per_element : 0.f;
    mean = guess + drift;
    const float variance = sum_dd * per_element - drift * drift;
    rstd = inverse_sqrt((variance < 0.f ? 0.f : variance) + op.eps);
  }

  DSOPS_FN float normalize(float x) const { return (x - mean) * rstd; }
};

// dx, from sums of g = dy * weight and of g * d.
struct NormGradient {
  float rstd, mean_g, mean_g_normal;

  template <class Op>
  DSOPS_FN NormGradient(const Op& op, const Moments& moments, float sum_g, float sum_gd) {
    const float per_element = reciprocal(float(op.width));
    rstd = moments.rstd;
    mean_g = op.center ? sum_g * per_element : 0.f;
    mean_g_normal = (sum_gd - moments.drift * sum_g) * rstd * per_element;
  }

  DSOPS_FN float dx(float g, float normal) const {
    return (g - mean_g - normal * mean_g_normal) * rstd;
  }
};

// All that a row contributes to its elements' gradients.
struct RowTerms {
  Moments moments;
  NormGradient gradient;
};

}  // namespace dsops
