// Rotary position embedding. Its gradient is the same op with sign = -1.
#pragma once

#include "common/rows.h"

namespace dsops {

// The queries or the keys. They share their angles, but may differ in heads and strides.
template <class T>
struct Rotated {
  Rows<T> x;
  T* y;
  i64 rows;
  Rows<i64> positions;  // may be absent
  TableRows cos, sin;   // by position, or with no positions by row of x
};

template <class T>
struct Rotary {
  Rotated<T> parts[2];  // the second may have no rows
  i64 dim, pairs;       // columns from 2 * pairs on are copied
  i64 most_positions;
  float sign;
  bool interleaved;  // pair i is columns (2 i, 2 i + 1), not (i, pairs + i)
  bool per_column;   // the tables have an entry for each column, not for each pair

  // Where in a table's row are the entries that make a pair's first or second result, if pairs are
  // not interleaved. The gradient is the transpose, in which the two trade sines.
  DSOPS_FN i64 cos_start(int which) const { return per_column && which ? pairs : 0; }
  DSOPS_FN i64 sin_start(int which) const { return cos_start(which != (sign < 0.f)); }

  // Which row of the tables holds a row's angles, or -1 if its position is beyond them.
  DSOPS_FN i64 angles(const Rotated<T>& part, i64 row) const {
    if (!part.positions.data) return row;
    const i64 position = *part.positions[row];
    return u64(position) < u64(most_positions) ? position : -1;
  }
};

template <class T>
void run(const Rotary<T>&, const Call&);

DSOPS_FN void rotate(float& a, float& b, float cos, float sin) {
  const float first = a * cos - b * sin;
  b = a * sin + b * cos;
  a = first;
}

// The same for an interleaved pair whose columns have their own entries.
DSOPS_FN void rotate_by_column(float* pair, const float* cos, const float* sin, float sign) {
  const float a = pair[0], b = pair[1];
  pair[0] = a * cos[0] - b * (sign * (sign < 0.f ? sin[1] : sin[0]));
  pair[1] = a * (sign * (sign < 0.f ? sin[0] : sin[1])) + b * cos[1];
}

}  // namespace dsops
