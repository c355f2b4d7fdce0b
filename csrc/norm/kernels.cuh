#pragma once

#include "gpu/row.cuh"
#include "norm/op.h"

namespace dsops::gpu {

template <class T, Fit F>
DSOPS_DEVICE Floats load_weight(const Weight& weight, i64 column, Span<F> span) {
  Floats w = load_or<T>(weight.table, column, span, 1.f);
  if (weight.offset != 0.f) for_chunk([&](int j) { w[j] += weight.offset; });
  return w;
}

// Holds a row of x + residual, rounded to T, and writes it to `total`. With no residual it holds x.
template <class R, class T>
DSOPS_DEVICE auto hold_total(R row, const T* x, const T* residual, T* total) {
  struct Inputs {
    Raw<T> x, residual;
  };
  const auto each = hold(
      row,
      [=](auto at) {
        Inputs in;
        in.x = load(x + at.column, at.aligned());
        if (residual) in.residual = load(residual + at.column, at);
        return in;
      },
      [=](auto at, const Inputs& in) {
        if (!residual) return in.x;
        Floats sum = unpack(in.x);
        const Floats other = unpack(in.residual);
        at.each([&](int j) { sum[j] += other[j]; });
        return pack<T>(sum);
      });
  if (residual) each([&](auto at, const Raw<T>& sum) { store(total + at.column, at, sum); });
  return each;
}

template <class T, class R>
__global__ void __launch_bounds__(kMaxThreads, R::kOverflows) norm_kernel(const Norm<T> op) {
  vendor::wait_for_earlier_kernels();
  typename R::Blocks team;
  const i64 index = row_index<decltype(team)>(), start = index * op.width;
  const T* const x_row = op.x[index];
  const R row(index < op.rows ? op.width : 0, x_row);
  const auto each = hold_total(row, x_row, op.residual[index], op.total + start);
  if (!op.total) prefetch_successor<R>(op.x, op.rows, op.width);  // two would overfill L2

  float guess[1] = {0.f};
  if (op.center) {
    each([&](auto at, const Raw<T>& raw) {
      const Floats x = unpack(afresh(raw));
      at.each([&](int j) { guess[0] += x[j]; });
    });
    reduce_sum(guess, team);
    guess[0] *= reciprocal(float(op.width));
  }
  float sums[2] = {0.f, 0.f};
  each([&](auto at, const Raw<T>& raw) {
    const Floats x = unpack(afresh(raw));
    at.each([&](int j) {
      const float d = x[j] - guess[0];
      sums[0] += d;
      sums[1] = fmaf(d, d, sums[1]);
    });
  });
  reduce_sum(sums, team);

  const Moments moments(op, guess[0], sums[0], sums[1]);
  const auto write = [&](auto at, const Raw<T>& raw, const Floats& weight, const Floats& bias) {
    Floats y = unpack(raw);
    at.each([&](int j) { y[j] = moments.normalize(y[j]) * weight[j] + bias[j]; });
    store(op.y + start + at.column, at, pack<T>(y));
  };
  // The usual case has no time to ask each chunk's tables what they hold.
  const T *weight = static_cast<const T*>(op.weight.table.data),
          *bias = static_cast<const T*>(op.bias.data);
  const bool are_in_t = !op.weight.table.is_fp32 && !op.bias.is_fp32 && sizeof(T) < sizeof(float);
  if (!R::kOverflows && are_in_t && weight && op.weight.offset == 0.f) {
    each([&](auto at, const Raw<T>& raw) {
      const Raw<T> w = load(weight + at.column, at),
                   b = bias ? load(bias + at.column, at) : Raw<T>{};
      write(at, raw, unpack(w), unpack(b));
    });
  } else {
    each([&](auto at, const Raw<T>& raw) {
      write(at, raw, load_weight<T>(op.weight, at.column, at),
            load_or<T>(op.bias, at.column, at, 0.f));
    });
  }
}

}  // namespace dsops::gpu
