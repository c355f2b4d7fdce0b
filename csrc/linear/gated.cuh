// A warp takes one feature of a few rows.
#pragma once

#include "linear/plain.cuh"

namespace dsops::gpu {

template <class T>
__global__ void __launch_bounds__(kPlainWarps* vendor::kWarp)
    gated_linear_kernel(const GatedLinear<T> op) {
  vendor::wait_for_earlier_kernels();
  const PlainShare share(op.rows);
  const bool exists = share.feature < op.features;
  const T *gate = op.gate + share.feature * op.width, *up = op.up + share.feature * op.width;
  const T* x[kPlainRows];
#pragma unroll
  for (int row = 0; row < kPlainRows; ++row) x[row] = op.x[share.first_row + row];

  struct Weights {
    Raw<T> gate, up;
  };
  float gate_sums[kPlainRows] = {}, up_sums[kPlainRows] = {};
  const auto fetch = [&](auto at) {
    return Weights{load(gate + at.column, at), load(up + at.column, at)};
  };
  Row<kPart, 0, 2>(exists ? op.width : 0).each_beyond(fetch, [&](auto at, const Weights& weights) {
    const Floats g = unpack(weights.gate), u = unpack(weights.up);
#pragma unroll
    for (int row = 0; row < kPlainRows; ++row) {
      if (row >= share.rows) break;
      const Floats v = unpack(load(x[row] + at.column, at));
      for_chunk([&](int j) { gate_sums[row] += g[j] * v[j], up_sums[row] += u[j] * v[j]; });
    }
  });
  const float of_gate = total_of_own_row(gate_sums), of_up = total_of_own_row(up_sums);
  if (!exists || threadIdx.x >= share.rows) return;
  store_one(op.y + (share.first_row + threadIdx.x) * op.features + share.feature,
            gated(op.activation, of_gate, of_up));
}

}  // namespace dsops::gpu
