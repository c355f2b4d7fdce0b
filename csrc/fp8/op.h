// The casts of fp8 training, whose products are torch's. docs/explanation/fp8.md has the design.
// Every matrix here is e4m3 codes with an fp32 scale for each row. These ops take only dense,
// aligned arrays whose width is a multiple of kFp8Multiple.
#pragma once

#include "pointwise/activations.h"
#include "quantize/op.h"

namespace dsops {

// torch's fp8 product needs this of the dimension that it sums over.
constexpr int kFp8Multiple = 16;

constexpr int kFp8ScratchSize = 32;

struct Fp8Rows {
  u8* codes;
  float* scale;
};

// The gradients of an MLP's gate, and its result again. They are rounded to bf16 before their cast.
struct Fp8GateBackward {
  const bf16 *gate, *up, *dy;
  Fp8Rows y;
  Fp8Rows gradients;  // each row is dgate and then dup
  i64 rows, width;
  int activation;
};

// Transposes a matrix. Its rows become the dimension that a product sums over, where torch takes no
// scales. So they all get the largest of their scales, and zeros fill them up to kFp8Multiple.
struct Fp8Transpose {
  enum Source { kFp32, kBf16, kCodes };
  Source source;
  const void *first, *second;  // the rows from `first_rows` on are in `second`
  const float* scale;
  // With kCodes, the scales of the product's other operand. Only the product of two rows' scales
  // matters to it, so both take the geometric mean, and neither has to hold the whole range.
  const float* other_scale;
  float sign;  // of the dither: 1 for one operand, and -1 for the other
  Fp8Rows result;
  float* scratch;  // kFp8ScratchSize
  i64 first_rows, rows, width;

  DSOPS_FN i64 padded_rows() const { return ceil_div(rows, kFp8Multiple) * kFp8Multiple; }

  // Rounding codes again after a factor near 1 would give each its old value, which is a bias if
  // the rows' scales are alike. So the rows' factors are spread evenly over an octave.
  DSOPS_FN float dither(i64 row) const {
    const float fraction = float(u32(row) * 0x9e3779b9u) * 0x1p-32f;  // row times the golden ratio
    return exponential(sign * (fraction - 0.5f) * 0.693147181f);
  }

  // NaN becomes +inf, so that it survives a maximum and spoils the product.
  DSOPS_FN float row_scale(i64 row) const {
    float own = scale[row];
    if (source == kCodes) own = square_root(own) * square_root(other_scale[row]) * dither(row);
    return at_most(own, infinity());
  }

  // A row's elements are multiplied by this, and divided by the largest row_scale.
  DSOPS_FN float row_weight(i64 row) const { return source == kCodes ? row_scale(row) : 1.f; }

  template <class Element>
  DSOPS_FN const Element* row_at(i64 row) const {
    if (row < first_rows) return static_cast<const Element*>(first) + row * width;
    return static_cast<const Element*>(second) + (row - first_rows) * width;
  }
};

void run(const Fp8GateBackward&, const Call&);
void run(const Fp8Transpose&, const Call&);

// `reach` is the row's largest magnitude, or +inf if it has an element that is not finite.
DSOPS_FN Encoder fp8_encoder(float reach) {
  Layout layout{};
  layout.floating = true;
  return Encoder(-reach, reach, layout, true);
}

}  // namespace dsops
