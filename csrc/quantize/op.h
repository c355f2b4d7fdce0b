// Group-wise quantization: x is about code * scale + offset. docs/reference/quantization.md has the
// layout. These files are compiled without fused multiply-add, so all backends give the same bits.
#pragma once

#include "common/rows.h"
#include "quantize/fp8.h"
#include "quantize/scales.h"

namespace dsops {

enum Format { kInt8, kInt4, kFp8 };

struct Group {
  i64 size;
  i64 element;  // where it starts in the wide tensor
  i64 byte;     // where it starts in the codes
};

struct Layout {
  i64 rows, width;
  i64 group_size;  // at most the width; even for 4 bits, unless it is the width
  i64 groups_per_row;
  Divisor by_row;  // of a group's index
  int bits;
  bool floating;  // the codes are fp8 e4m3, not integers
  bool is_even;   // no group is short

  DSOPS_FN i64 groups() const { return rows * groups_per_row; }
  DSOPS_FN i64 bytes(i64 elements) const { return bits == 8 ? elements : (elements + 1) >> 1; }

  DSOPS_FN Group group(i64 index) const {
    if (is_even) {  // the usual case needs no division
      return {group_size, index * group_size, index * bytes(group_size)};
    }
    const i64 row = by_row.divide(index), column = (index - row * groups_per_row) * group_size;
    return {lesser(group_size, width - column), row * width + column,
            row * bytes(width) + bytes(column)};
  }

  // Where a group starts in an input that has gaps.
  DSOPS_FN i64 offset(const Strides& strides, i64 index, const Group& group) const {
    const i64 row = by_row.divide(index);
    return strides(row) + (group.element - row * width);
  }
  // Not `rows.data + offset(...)`: nvcc then works out each load's address anew, which makes
  // swiglu_quantize 3% slower.
  template <class T>
  DSOPS_FN const T* start(const Rows<T>& rows, i64 index, const Group& group) const {
    const i64 row = by_row.divide(index);
    return rows[row] + (group.element - row * width);
  }

  // Each eight elements of a group share one Philox block.
  DSOPS_FN u64 random_block(i64 index, i64 column) const {
    return index * ((group_size + 7) >> 3) + (column >> 3);
  }
};

// What is quantized. A fused producer's result is rounded to T, as if it had been stored.
enum Producer { kInput, kSwiglu, kAddRmsNorm };

template <class T, Producer P>
struct Quantizer {
  Rows<T> x, other;  // `other` is swiglu's up, or the norm's residual
  Table weight;      // this and the next two are the norm's; weight may be null
  T* total;
  float* rstd;      // [rows], scratch
  const u64* seed;  // null for nearest rounding, which is all that fused producers have
  u8* data;
  float *scale, *offset;  // offset is null for symmetric, which is all that they have too
  float eps;
  Layout layout;
  bool is_dense;  // of both inputs

  DSOPS_FN const T* start(const Rows<T>& rows, i64 index, const Group& group) const {
    return is_dense ? rows.data + group.element : layout.start(rows, index, group);
  }
  DSOPS_FN bool is_stochastic() const { return P == kInput && seed; }
  DSOPS_FN bool is_symmetric() const { return P != kInput || !offset; }
};

template <class T>
using Quantize = Quantizer<T, kInput>;
template <class T>
using SwigluQuantize = Quantizer<T, kSwiglu>;
template <class T>
using AddRmsNormQuantize = Quantizer<T, kAddRmsNorm>;

template <class T>
struct Dequantize {
  const u8* data;
  Scales scale;
  const float* offset;
  T* x;
  Layout layout;
};

template <class T, Producer P>
void run(const Quantizer<T, P>&, const Call&);
template <class T>
void run(const Dequantize<T>&, const Call&);

template <class T>
DSOPS_FN float inverse_rms(const AddRmsNormQuantize<T>& op, float sum_of_squares) {
  return inverse_sqrt(sum_of_squares * reciprocal(float(op.layout.width)) + op.eps);
}

// Maps a group's values to codes.
struct Encoder {
  float scale, offset, inverse, lowest, highest;

  // `high` is +inf for a group that holds a NaN or an infinity.
  DSOPS_FN Encoder(float low, float high, const Layout& layout, bool symmetric) {
    highest = layout.floating ? kLargestFp8 : layout.bits == 8 ? 127.f : 7.f;
    lowest = symmetric ? -highest : -highest - 1.f;
    // Halving first keeps high - low finite.
    const float reach = symmetric ? at_least(-low, high) : 0.5f * high - 0.5f * low;
    scale = reach / (0.5f * (highest - lowest));
    if (scale < 1.17549435e-38f) scale = 0.f;  // a subnormal's inverse may overflow
    if (high == infinity()) scale = not_a_number();
    offset = symmetric ? 0.f : low - lowest * scale;
    inverse = scale == 0.f ? 0.f : 1.f / scale;
  }

  DSOPS_FN float steps(float x) const { return (x - offset) * inverse; }

  // x / scale, rounded as a division rounds: fp8's codes are torch's cast of just that.
  DSOPS_FN float quotient(float x) const {
#if defined(DSOPS_DEVICE_PASS)
    const float rough = x * inverse;
    return fmaf(-fmaf(rough, scale, -x), inverse, rough);
#else
    return x / (scale == 0.f ? infinity() : scale);
#endif
  }

  // As round(steps(x)), which for a symmetric group never leaves the range.
  DSOPS_FN u32 symmetric_code(float x) const { return to_bits(x * inverse + kRounder); }

  // The code is in the low bits of the result.
  DSOPS_FN u32 round(float steps) const {
    return to_bits(at_most(at_least(steps, lowest), highest) + kRounder);
  }
};

// Uniform in (-0.5, 0.5), from the low 16 bits. They are made odd, so a whole code never moves.
DSOPS_FN float dither(u32 word) { return from_bits(0x43000001u | (word & 0xffffu)) - 128.5f; }

// The value of the Bits-wide two's-complement code in the low bits of `word`.
template <int Bits>
DSOPS_FN float decode(u32 word, float scale, float offset) {
  return float(int(word << (32 - Bits)) >> (32 - Bits)) * scale + offset;
}

}  // namespace dsops
