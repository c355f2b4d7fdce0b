#include "cpu/parallel.h"
#include "rotary/exports.h"

namespace dsops {
using namespace cpu;

template <class T>
void run(const Rotary<T>& op, const Call& call) {
  const i64 first_rows = op.parts[0].rows;
  parallel(call, {first_rows + op.parts[1].rows, op.dim, 3, op.dim}, [&](auto isa, Task task) {
    const i64 pairs = op.pairs;
    const float sign = op.sign;
    // Neighbouring heads share their angles, which are then converted once.
    struct Angles {
      const float* values = nullptr;
      i64 start;
    } cosines, sines;
    const auto angles = [&](Angles& last, const TableRows& rows, i64 row, float* buffer) {
      const i64 start = rows.strides(row);
      if (!last.values || start != last.start)
        last = {widen_table<T>(isa, rows.table, start, buffer, pairs << op.per_column), start};
      return last.values;
    };
    for (i64 item = task.begin; item < task.end; ++item) {
      const Rotated<T>& part = op.parts[item >= first_rows];
      const i64 row = item < first_rows ? item : item - first_rows, at = op.angles(part, row);
      float* y = staging(part.y + row * op.dim, task.buffer(2));
      narrow(isa, widen(isa, part.x[row], y, op.dim), y, op.dim);
      if (at < 0) {
        std::fill_n(y, 2 * pairs, not_a_number());
      } else {
        const float* cos = angles(cosines, part.cos, at, task.buffer(0));
        const float* sin = angles(sines, part.sin, at, task.buffer(1));
        if (op.interleaved && op.per_column) {
#pragma omp simd
          for (i64 i = 0; i < 2 * pairs; i += 2) rotate_by_column(y + i, cos + i, sin + i, sign);
        } else if (op.interleaved) {
#pragma omp simd
          for (i64 i = 0; i < pairs; ++i) rotate(y[2 * i], y[2 * i + 1], cos[i], sign * sin[i]);
        } else {
          const float* cos1 = cos + op.cos_start(1);
          const float *sin0 = sin + op.sin_start(0), *sin1 = sin + op.sin_start(1);
#pragma omp simd
          for (i64 i = 0; i < pairs; ++i) {
            const float a = y[i], b = y[pairs + i];
            y[i] = a * cos[i] - b * (sign * sin0[i]);
            y[pairs + i] = a * (sign * sin1[i]) + b * cos1[i];
          }
        }
      }
      narrow(isa, y, part.y + row * op.dim, op.dim);
    }
  });
}

}  // namespace dsops
