#include "adamw/exports.h"
#include "common/random.h"
#include "cpu/parallel.h"

namespace dsops {
using namespace cpu;

constexpr i64 kTile = 512;

template <class T, class M, class Isa>
static void update(Isa isa, Task task, const AdamWStep step, bool stochastic,
                   const AdamWTensor<T, M>& tensor, i64 at, i64 n) {
  const auto get = [&](const auto* p, int k) { return widen(isa, p + at, task.buffer(k), n); };
  const auto out = [&](auto* p, int k) { return staging(p + at, task.buffer(k)); };
  u32 words[kTile / 2];
  for (i64 i = 0; stochastic && may_dither(tensor.parameter) && i < n; i += 8)
    philox(step.seed, (at + i) / 8, words + i / 2);
  const auto put = [&](float* values, auto* p) {
    for (i64 i = 0; stochastic && may_dither(p) && i < n; ++i)
      values[i] = dithered(p, values[i], words[i / 2] >> i % 2 * 16);
    narrow(isa, values, p + at, n);
  };
  const float *g = get(tensor.gradient, 0), *p = get(tensor.parameter, 1);
  const float *m = get(tensor.mean, 2), *v = get(tensor.square, 3);
  float *new_p = out(tensor.parameter, 1), *new_m = out(tensor.mean, 2);
  float* new_v = out(tensor.square, 3);
  const auto sweep = [&](auto denominator) {
#pragma omp simd
    for (i64 i = 0; i < n; ++i) {
      const float mean = step.mean(m[i], g[i]), square = step.square(v[i], g[i]);
      new_m[i] = mean;
      new_v[i] = square;
      new_p[i] = step.parameter(p[i], mean, denominator(i, square));
    }
  };
  if (tensor.largest_square) {
    const float* top = get(tensor.largest_square, 4);
    float* new_top = out(tensor.largest_square, 4);
    sweep([=](i64 i, float square) { return new_top[i] = step.largest(top[i], square); });
    put(new_top, tensor.largest_square);
  } else {
    sweep([](i64, float square) { return square; });
  }
  put(new_p, tensor.parameter);
  put(new_m, tensor.mean);
  put(new_v, tensor.square);
}

// The threads share out the tiles of all tensors together.
template <class T, class M>
void run(const AdamW<T, M>& op, const Call& call) {
  i64 tiles = 0;
  for (i64 i = 0; i < op.count; ++i) tiles += ceil_div(op.tensors[i].size, kTile);
  parallel(call, {tiles, kTile, 5, kTile}, [&](auto isa, Task task) {
    for (i64 i = 0, first = 0; first < task.end; first += ceil_div(op.tensors[i++].size, kTile)) {
      const AdamWTensor<T, M>& tensor = op.tensors[i];
      const AdamWStep step(op.settings, tensor);
      const i64 end = lesser(tensor.size, (task.end - first) * kTile);
      for (i64 at = std::max<i64>(task.begin - first, 0) * kTile; at < end; at += kTile) {
        update(isa, task, step, op.settings.stochastic, tensor, at, lesser(kTile, end - at));
      }
    }
  });
}

}  // namespace dsops
