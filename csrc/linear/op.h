// y = x W^T + bias, where W is quantized. These kernels are for few rows of x: they decode W anew
// for each row, or for each few.
#pragma once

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

// The codes in a word of 32 bits.
template <Format Q>
constexpr int kPerWord = Q == kInt4 ? 8 : 4;

}  // namespace dsops
