#pragma once

#include "common/random.h"
#include "cpu/parallel.h"
#include "pointwise/op.h"

namespace dsops {

template <class T, class Formula>
void run(const Pointwise<T, Formula>& op, const Call& call) {
  using namespace cpu;
  constexpr i64 kTile = 512;
  parallel(call, {ceil_div(op.size, kTile), kTile, 7, kTile}, [&](auto isa, Task task) {
    const Formula formula = op.formula;
    u32 words[kTile] = {};
    const float* bias = widen_or<T>(isa, Table{}, task.buffer(3), kTile, 0.f);
    for (i64 start = task.begin * kTile; start < lesser(task.end * kTile, op.size);
         start += kTile) {
      const i64 n = lesser(kTile, op.size - start);
      // part(row, column, buffer, count) widens some of a row. A tile may span several rows.
      const auto gather = [&](float* buffer, auto part) -> const float* {
        i64 row = op.by_width.divide(start), column = start - row * op.width;
        if (column + n <= op.width) return part(row, column, buffer, n);
        for (i64 done = 0; done < n; ++row, column = 0) {
          const i64 count = lesser(n - done, op.width - column);
          narrow(isa, part(row, column, buffer + done, count), buffer + done, count);
          done += count;
        }
        return buffer;
      };
      const float* in[3] = {};
      for (int k = 0; k < Formula::kInputs; ++k) {
        const auto part = [&](i64 row, i64 column, float* buffer, i64 count) {
          return widen(isa, op.in[k][row] + column, buffer, count);
        };
        in[k] = op.is_dense ? widen(isa, op.in[k].data + start, task.buffer(k), n)
                            : gather(task.buffer(k), part);
      }
      if (Formula::kTakesBias && op.bias.data) {
        bias = gather(task.buffer(3), [&](i64, i64 column, float* buffer, i64 count) {
          return widen_table<T>(isa, op.bias, column, buffer, count);
        });
      }
      if (Formula::kRandom && op.seed) {
        const u64 seed = *op.seed;
        for (i64 block = 0; block < ceil_div(n, 4); ++block)
          philox(seed, start / 4 + block, words + 4 * block);
      }
      const float *a = in[0], *b = in[1], *c = in[2];
      float *second = task.buffer(5), *third = task.buffer(6);
      write(isa, op.out[0] + start, task.buffer(4), n, [&, a, b, c, bias, second, third](i64 i) {
        const Results results = formula(a[i] + bias[i], Formula::kInputs > 1 ? b[i] : 0.f,
                                        Formula::kInputs > 2 ? c[i] : 0.f, words[i]);
        if (Formula::kOutputs > 1) second[i] = results.second;
        if (Formula::kOutputs > 2) third[i] = results.third;
        return results.first;
      });
      if constexpr (Formula::kOutputs > 1) narrow(isa, second, op.out[1] + start, n);
      if constexpr (Formula::kOutputs > 2) {
        if (op.out[2]) narrow(isa, third, op.out[2] + start, n);
      }
    }
  });
}

}  // namespace dsops
