// y = x W^T + bias, where W is quantized. In a mixture of experts, each row of x has its own W.
#pragma once

#include "pointwise/activations.h"
#include "quantize/op.h"

namespace dsops {

constexpr int kNoExpert = -1;

// Which weight each row of x is multiplied by. An ordinary layer has one expert, and no list.
struct Experts {
  const i64* of_row;
  i64 count;

  // A row with kNoExpert gets zeros.
  DSOPS_FN i64 operator[](i64 row) const {
    if (!of_row) return 0;
    return u64(of_row[row]) < u64(count) ? of_row[row] : kNoExpert;
  }

  // With so few rows, neighbours seldom have the same expert, so each row is best taken alone.
  DSOPS_FN bool are_scattered(i64 rows) const { return of_row && rows <= count; }
};

struct Weight {
  const u8* data;
  Scales scale;
  const float* offset;
  Layout layout;
};

template <class T>
struct Linear {
  Rows<T> x;
  const u8* data;
  Scales scale;
  const float* offset;
  Layout layout;  // of W, which has a row for each feature of each expert
  Table bias;     // may be null; experts have none
  T* y;
  i64 rows, features;
  Experts experts;
  float* scratch;  // may be null; it lets the Hopper kernel share out its work more evenly
  i64 scratch_size;

  // With a second weight U, which is quantized like W, y = activation(x W^T) * (x U^T).
  Weight up;
  int activation;

  DSOPS_FN bool is_gated() const { return up.data; }
  DSOPS_FN Weight weight(bool is_up) const {
    return is_up ? up : Weight{data, scale, offset, layout};
  }
};

template <class T>
void run(const Linear<T>&, const Call&);

// activation(x G^T) * (x U^T), of weights that are not quantized. For a few rows it is worth having
// because one launch costs the host less than three.
template <class T>
struct GatedLinear {
  Rows<T> x;
  const T *gate, *up;
  T* y;
  i64 rows, width, features;
  int activation;
};

template <class T>
void run(const GatedLinear<T>&, const Call&);

// The codes in a word of 32 bits.
template <Format Q>
constexpr int kPerWord = Q == kInt4 ? 8 : 4;

}  // namespace dsops
