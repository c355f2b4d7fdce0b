#pragma once

#include "gpu/row.cuh"
#include "loss/op.h"

namespace dsops::gpu {

// A kernel cannot raise an error, so a target that is no class gives NaN.
template <class T, class R>
__global__ void __launch_bounds__(kMaxThreads, R::kOverflows)
    cross_entropy_kernel(const CrossEntropy<T> op) {
  vendor::wait_for_earlier_kernels();
  typename R::Blocks team;
  const i64 index = row_index<decltype(team)>();
  const T* const logits = op.logits[index];
  const R row(index < op.rows ? op.width : 0, logits);
  const i64 target = index < op.rows ? op.target[index] : op.ignore_index;
  const bool counts = target != op.ignore_index, is_class = u64(target) < u64(op.width);
  const bool is_first = threadIdx.x == 0 && team.rank() == 0;
  const auto capped = [&](auto at, const Raw<T>& raw) {
    Floats z = unpack(afresh(raw, at));
    if (op.cap != 0.f) at.each([&](int j) { z[j] = op.capped(z[j]); });
    return z;
  };
  const auto each = hold(
      row, [&](auto at) { return counts ? load(logits + at.column, at.aligned()) : Raw<T>{}; });
  // This joins a sum, so it is read before any thread overwrites it.
  float of_target = 0.f, target_weight = not_a_number(), dloss = 0.f;
  if (counts && is_class) {
    if (is_first) of_target = capped(Span<kOne>{}, load(logits + target, Span<kOne>{}))[0];
    target_weight = load_or<T>(op.weight, target, Span<kOne>{}, 1.f)[0];
    if (op.dloss) dloss = op.dloss[index];
  }

  float top[1] = {-infinity()};
  each([&](auto at, const Raw<T>& raw) {
    const Floats logit = unpack(afresh(raw, at));
    at.each([&](int j) { top[0] = at_least(logit[j], top[0]); });
  });
  reduce_max(top, team);
  if (op.cap != 0.f) top[0] = op.capped(top[0]);

  float sums[kLossSums] = {0.f, is_first ? of_target - top[0] : 0.f};
  each([&](auto at, const Raw<T>& raw) {
    const Floats z = capped(at, raw);
    at.each([&](int j) { sums[kExponentials] += exponential(z[j] - top[0]); });
    if (op.smoothing == 0.f) return;
    const Floats weight = load_or<T>(op.weight, at.column, at, 1.f);
    at.each([&](int j) { sums[kWeighted] += weight[j] * (z[j] - top[0]), sums[kWeights] += weight[j]; });
  });
  reduce_sum(sums, team);
  const RowLoss terms(op, sums, counts ? target_weight : 0.f, dloss);
  if (is_first && index < op.rows) op.loss[index] = counts ? terms.loss : 0.f;
  if (!op.dlogits) return;

  each([&](auto at, const Raw<T>& raw) {
    const Floats z = capped(at, raw);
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
    store(op.dlogits + index * op.width + at.column, at, pack<T>(dz));
  });
}

}  // namespace dsops::gpu
