#pragma once

#include "gpu/row.cuh"
#include "loss/op.h"

namespace dsops::gpu {

// A vocabulary outgrows registers, so one pass finds the largest logit and the sums together, and a
// second writes the gradient. A kernel cannot raise an error, so a target that is no class gives
// NaN.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1) cross_entropy_kernel(const CrossEntropy<T> op) {
  vendor::wait_for_earlier_kernels();
  const i64 index = row_index();
  const T* const logits = op.logits[index];
  const i64 target = index < op.rows ? op.target[index] : op.ignore_index;
  const bool counts = target != op.ignore_index, is_class = u64(target) < u64(op.width);
  const Row<kLoose, 0, kHeld<T>> row(index < op.rows ? op.width : 0, logits);
  const auto each = hold(
      row, [&](auto at) { return counts ? load(logits + at.column, at.aligned()) : Raw<T>{}; },
      [&](auto at, const Raw<T>& raw) {
        Floats z = unpack(raw);
        if (op.cap != 0.f) at.each([&](int j) { z[j] = op.capped(z[j]); });
        return z;
      });
  // This joins a sum, so it is read before any thread overwrites it.
  float of_target = 0.f, target_weight = not_a_number(), dloss = 0.f;
  if (counts && is_class) {
    of_target = to_float(logits[target]);
    target_weight = load_or<T>(op.weight, target, Span<kOne>{}, 1.f)[0];
    if (op.dloss) dloss = op.dloss[index];
  }

  float own_top = -3e38f, sums[kLossSums] = {};
  each([&](auto at, const Floats& z) {
    const float before = own_top;
    at.each([&](int j) { own_top = at_least(z[j], own_top); });
    sums[kExponentials] *= exponential(before - own_top);
    at.each([&](int j) { sums[kExponentials] += exponential(z[j] - own_top); });
    if (op.smoothing == 0.f) return;
    const Floats weight = load_or<T>(op.weight, at.column, at, 1.f);
    at.each([&](int j) { sums[kWeighted] += weight[j] * z[j], sums[kWeights] += weight[j]; });
  });
  float top[1] = {own_top};
  reduce_max(top);
  sums[kExponentials] *= exponential(own_top - top[0]);
  sums[kWeighted] -= sums[kWeights] * top[0];
  if (threadIdx.x == 0)
    sums[kOfTarget] = (op.cap != 0.f ? op.capped(of_target) : of_target) - top[0];
  reduce_sum(sums);
  const RowLoss terms(op, sums, target_weight, dloss);
  if (threadIdx.x == 0 && index < op.rows) op.loss[index] = counts ? terms.loss : 0.f;
  if (!op.dlogits) return;

  each([&](auto at, const Floats& z) {
    Floats dz{};
    at.each([&](int j) { dz[j] = terms.of_exponential * exponential(z[j] - top[0]); });
    if (op.smoothing != 0.f) {
      const Floats weight = load_or<T>(op.weight, at.column, at, 1.f);
      at.each([&](int j) { dz[j] -= terms.of_weight * weight[j]; });
    }
    if (u64(target - at.column) < kChunk) {
      at.each([&](int j) { dz[j] -= j == int(target - at.column) ? terms.of_target : 0.f; });
    }
    if (op.cap != 0.f) at.each([&](int j) { dz[j] *= op.slope_of_cap(z[j]); });
    store(op.dlogits + index * op.width + at.column, at, counts ? pack<T>(dz) : Raw<T>{});
  });
}

constexpr int kScaleThreads = 256;

template <class T>
__global__ void __launch_bounds__(kScaleThreads) scale_gradient_kernel(const ScaleGradient<T> op) {
  vendor::wait_for_earlier_kernels();
  const i64 index = (i64(blockIdx.x) * kScaleThreads + threadIdx.x) * kChunk;
  if (index >= op.size) return;
  const Span<kPart> span = leading<kPart>(op.size - index);
  const float factor = *op.factor;
  Floats y = unpack(load(op.x + index, span));
  for_chunk([&](int j) { y[j] *= factor; });
  store(op.y + index, span, pack<T>(y));
}

}  // namespace dsops::gpu
