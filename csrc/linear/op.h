// y = x W^T + bias, where W is quantized. These kernels are for few rows of x: they decode W anew
// for each row, or for each few.
#pragma once

#include "pointwise/activations.h"
#include "quantize/op.h"

namespace dsops {

template <class T>
struct Linear {
  Rows<T> x;
  const u8* data;
  const float *scale, *offset;
  Layout layout;  // of W, which has a row for each feature
  Table bias;     // may be null
  T* y;
  i64 rows;
};

template <class T>
void run(const Linear<T>&, const Call&);

// activation(x G^T) * (x U^T), of weights that are not quantized. For a few rows it is worth having
// because one launch costs the host less than three.
template <class T>
struct GatedLinear {
  enum Activation { kSilu, kGeluTanh, kGeluErf };
  Rows<T> x;
  const T *gate, *up;
  T* y;
  i64 rows, width, features;
  int activation;

  DSOPS_FN float gated(float g, float u) const {
    if (activation == kSilu) return silu(g) * u;
    return g * (activation == kGeluErf ? erf_normal(g) : tanh_normal(g)).cdf * u;
  }
};

template <class T>
void run(const GatedLinear<T>&, const Call&);

// The codes in a word of 32 bits.
template <Format Q>
constexpr int kPerWord = Q == kInt4 ? 8 : 4;

}  // namespace dsops
