// The product in fp32, for any GPU, dtype and shape. A warp takes one feature of a few rows.
#pragma once

#include "gpu/row.cuh"
#include "linear/op.h"
#include "quantize/dequantize.cuh"

namespace dsops::gpu {

constexpr int kPlainRows = 4, kPlainWarps = 4;

// A warp's work. Neighbouring blocks have the same features, and find their weights in a cache.
struct PlainShare {
  i64 feature, first_row, rows;

  DSOPS_DEVICE PlainShare(i64 all_rows, int most_rows = kPlainRows) {
    const u32 row_blocks = u32(ceil_div(all_rows, most_rows));
    feature = i64(blockIdx.x / row_blocks) * kPlainWarps + threadIdx.y;
    first_row = i64(blockIdx.x % row_blocks) * most_rows;
    rows = lesser<i64>(all_rows - first_row, most_rows);
  }
};

// A warp's rows share a weight.
DSOPS_FN int plain_rows(const Experts& experts) { return experts.of_row ? 1 : kPlainRows; }

// Adds the lanes' sums. Lane i gets the total of row i.
DSOPS_DEVICE float total_of_own_row(float (&sums)[kPlainRows]) {
  reduce_lanes(sums, vendor::kWarp, Sum{});
  float total = 0.f;
#pragma unroll
  for (int row = 0; row < kPlainRows; ++row) {
    if (row == threadIdx.x) total = sums[row];
  }
  return total;
}

template <class T, Fit F>
__global__ void __launch_bounds__(kPlainWarps* vendor::kWarp)
    plain_linear_kernel(const Linear<T> op) {
  vendor::wait_for_earlier_kernels();
  const i64 width = op.layout.width, features = op.features;
  const auto [feature, first_row, rows] = PlainShare(op.rows, plain_rows(op.experts));
  const i64 expert = op.experts[first_row];
  const i64 start = (expert * features + feature) * width;
  const i64 end = feature < features && expert != kNoExpert ? width : 0;
  const T* x[kPlainRows];
#pragma unroll
  for (int row = 0; row < kPlainRows; ++row) x[row] = op.x[first_row + row];

  float y = 0.f;  // each of the first lanes finishes one row
#pragma unroll 1
  for (int i = 0; i < (op.is_gated() ? 2 : 1); ++i) {
    const Weight weight = op.weight(i);
    float sums[kPlainRows] = {};
#pragma unroll 1
    for (i64 column = threadIdx.x * kChunk; column < end; column += vendor::kWarp * kChunk) {
      const Span<F> span = leading<F>(width - column);
      const Floats w = dequantized(weight, start + column, span);
#pragma unroll
      for (int row = 0; row < kPlainRows; ++row) {
        if (row >= rows) break;
        const Floats v = unpack(load(x[row] + column, span));
        span.each([&](int j) { sums[row] += w[j] * v[j]; });
      }
    }
    const float sum = total_of_own_row(sums);
    y = i == 0 ? sum : gated(op.activation, y, sum);
  }
  if (threadIdx.x >= rows || feature >= features) return;
  const float bias = load_or<T>(op.bias, feature, Span<kOne>{}, 0.f)[0];
  store_one(op.y + (first_row + threadIdx.x) * features + feature, y + bias);
}

}  // namespace dsops::gpu
