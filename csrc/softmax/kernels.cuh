#pragma once

#include "gpu/row.cuh"
#include "softmax/op.h"

namespace dsops::gpu {

template <class T, class R>
__global__ void __launch_bounds__(kMaxThreads, R::kOverflows) softmax_kernel(const Softmax<T> op) {
  vendor::wait_for_earlier_kernels();
  typename R::Blocks team;
  const i64 index = row_index<decltype(team)>(), start = index * op.width;
  const T* const x = op.x[index];
  const R row(index < op.rows ? op.width : 0, x);
  const i64 visible = op.visible(index);
  const i64 mask_start = op.mask_start(index);
  const auto fetch = [&](auto at) {
    return at.column < visible ? load(x + at.column, at.aligned()) : Raw<T>{};
  };
  const auto logits = [&](auto at, const Raw<T>& raw) {
    Floats z = unpack(raw);
    // Fused into z - shift, this product would leave the largest z above the shift.
    at.each([&](int j) { z[j] = vendor::multiply(z[j], op.scale); });
    if (op.keep) {
      const Raw<u8> keep = load(op.keep + mask_start + at.column, at);
      at.each([&](int j) { z[j] = u8(extract(keep, j)) ? z[j] : -infinity(); });
    } else if (op.add.data) {
      const Floats add = load_table<T>(op.add, mask_start + at.column, at);
      at.each([&](int j) { z[j] += add[j]; });
    }
    if (at.column + kChunk > visible) {
      const int count = at.column < visible ? int(visible - at.column) : 0;
      at.each([&](int j) { z[j] = j < count ? z[j] : -infinity(); });
    }
    return z;
  };
  const auto each = hold(row, fetch, logits);

  float largest[1] = {-infinity()};
  each([&](auto at, const Floats& z) {
    at.each([&](int j) { largest[0] = at_least(z[j], largest[0]); });
  });
  if (!op.causal) prefetch_successor<R>(op.x, op.rows, op.width);
  reduce_max(largest, team);
  const float shift = softmax_shift(largest[0]);

  float sum[1] = {0.f};
  each([&](auto at, const Floats& z) {
    at.each([&](int j) { sum[0] += exponential(z[j] - shift); });
  });
  reduce_sum(sum, team);
  const float gain = softmax_gain(sum[0]);

  each([&](auto at, Floats z) {
    at.each([&](int j) { z[j] = exponential(z[j] - shift) * gain; });
    store(op.y + start + at.column, at, pack<T>(z));
  });
}

template <class T, class R>
__global__ void __launch_bounds__(kMaxThreads, R::kOverflows)
    softmax_backward_kernel(const SoftmaxBackward<T> op) {
  vendor::wait_for_earlier_kernels();
  typename R::Blocks team;
  const i64 index = row_index<decltype(team)>(), start = index * op.width;
  const T *y_row = op.y[index], *dy_row = op.dy[index];
  const R row(index < op.rows ? op.width : 0, y_row);
  struct Inputs {
    Raw<T> y, dy;
  };
  const auto each = hold(row, [&](auto at) {
    return Inputs{load(y_row + at.column, at.aligned()), load(dy_row + at.column, at)};
  });

  float sum[1] = {0.f};
  each([&](auto at, const Inputs& in) {
    const Floats y = unpack(in.y), dy = unpack(in.dy);
    at.each([&](int j) { sum[0] += y[j] * dy[j]; });
  });
  reduce_sum(sum, team);

  each([&](auto at, const Inputs& in) {
    const Floats y = unpack(afresh(in.y)), dy = unpack(afresh(in.dy));
    Floats dx;
    for_chunk([&](int j) { dx[j] = softmax_gradient(op.scale, y[j], dy[j], sum[0]); });
    store(op.dx + start + at.column, at, pack<T>(dx));
  });
}

}  // namespace dsops::gpu
