// Ops in which each output element depends on the same element of each input. Each has a file in
// elementwise/, which gives its formula.
#pragma once

#include "common/rows.h"

namespace dsops {

// A formula maps one element of each input, and a random word, to one element of each output.
// Arguments past its inputs are 0, and results past its outputs are dropped.
struct Results {
  float first, second, third;
};

template <int Inputs, int Outputs, bool Random = false>
struct Arity {
  static constexpr int kInputs = Inputs, kOutputs = Outputs;
  static constexpr bool kRandom = Random;
  static constexpr bool kTakesBias = false;  // a formula that does says so
};

template <class T, class Formula>
struct Pointwise {
  Rows<T> in[Formula::kInputs];
  Table bias;       // [width], added to in[0]; may be null
  const u64* seed;  // element i gets word i % 4 of Philox block i / 4; if null, the word 0
  T* out[Formula::kOutputs];  // a third may be null
  i64 size, width;
  Divisor by_width;
  bool is_dense;  // of all inputs
  Formula formula;
};

}  // namespace dsops
