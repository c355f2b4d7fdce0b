#include "cpu/parallel.h"
#include "loss/exports.h"

namespace dsops {
using namespace cpu;

template <class T>
void run(const CrossEntropy<T>& given, const Call& call) {
  for (i64 row = 0; row < given.rows; ++row) {
    const i64 target = given.target[row];
    if (target == given.ignore_index || u64(target) < u64(given.width)) continue;
    refuse("target holds %lld; expected a class from 0 to %lld, or ignore_index, which is %lld",
           target, given.width - 1, given.ignore_index);
  }
  parallel(call, {given.rows, given.width, 3, given.width}, [&](auto isa, Task task) {
    const CrossEntropy<T> op = given;
    const i64 n = op.width;
    const float* weight = widen_or<T>(isa, op.weight, task.buffer(0), n, 1.f);
    float *const buffer = task.buffer(1), *const e = task.buffer(2);
    for (i64 row = task.begin; row < task.end; ++row) {
      const i64 target = op.target[row];
      if (target == op.ignore_index) {
        op.loss[row] = 0.f;
        if (op.dlogits) std::fill_n(op.dlogits + row * n, n, T{});
        continue;
      }
      const float* z = widen(isa, op.logits[row], buffer, n);
      if (op.cap != 0.f) {
        write(isa, buffer, buffer, n, [=](i64 i) { return op.capped(z[i]); });
        z = buffer;
      }
      const float top = largest(n, [=](i64 i) { return z[i]; });
      float totals[kLossSums] = {sum(n, [=](i64 i) { return e[i] = exponential(z[i] - top); }),
                                 z[target] - top};
      if (op.smoothing != 0.f) {
        totals[kWeighted] = sum(n, [=](i64 i) { return weight[i] * (z[i] - top); });
        totals[kWeights] = sum(n, [=](i64 i) { return weight[i]; });
      }
      const RowLoss terms(op, totals, weight[target], op.dloss ? op.dloss[row] : 0.f);
      op.loss[row] = terms.loss;
      if (!op.dlogits) continue;
      write(isa, e, e, n,
            [=](i64 i) { return terms.of_exponential * e[i] - terms.of_weight * weight[i]; });
      e[target] -= terms.of_target;
      if (op.cap != 0.f) write(isa, e, e, n, [=](i64 i) { return e[i] * op.slope_of_cap(z[i]); });
      narrow(isa, e, op.dlogits + row * n, n);
    }
  });
}

template <class T>
void run(const ScaleGradient<T>& op, const Call& call) {
  constexpr i64 kTile = 2048;
  parallel(call, {ceil_div(op.size, kTile), kTile, 1, kTile}, [&](auto isa, Task task) {
    const float factor = *op.factor;
    for (i64 start = task.begin * kTile; start < task.end * kTile; start += kTile) {
      const float* const x = op.x + start;
      write(isa, op.y + start, task.buffer(0), lesser(kTile, op.size - start),
            [=](i64 i) { return x[i] * factor; });
    }
  });
}

}  // namespace dsops
