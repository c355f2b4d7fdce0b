#pragma once

#include "fp8/op.h"
#include "gpu/row.cuh"
#include "quantize/chunks.cuh"

namespace dsops::gpu {

// One block writes the result's scales, which are all the same. The next kernel reads them.
__global__ void __launch_bounds__(kMaxThreads) fp8_largest_scale_kernel(const Fp8Transpose op) {
  vendor::wait_for_earlier_kernels();
  float largest[1] = {0.f};
#pragma unroll 4
  for (i64 row = threadIdx.x; row < op.rows; row += kMaxThreads) {
    largest[0] = at_least(op.row_scale(row), largest[0]);
  }
  reduce_max(largest);
#pragma unroll 1
  for (i64 row = threadIdx.x; row < op.width; row += kMaxThreads) op.result.scale[row] = largest[0];
}

// A block takes a square tile, and each of its threads a square of kChunk by kChunk elements.
constexpr int kTransposeLanes = 16, kTransposeTile = kTransposeLanes * kChunk;

template <class Element>
DSOPS_DEVICE void load_square(const Fp8Transpose& op, i64 row, i64 column,
                              Floats (&square)[kChunk]) {
  Raw<Element> raw[kChunk] = {};
  for_chunk([&](int i) {
    if (row + i < op.rows && column < op.width) {
      raw[i] = load(op.row_at<Element>(row + i) + column, Span<kWhole>{});
    }
  });
  for_chunk([&](int i) {
    if constexpr (sizeof(Element) == 1) {
      square[i] = unpack_fp8(raw[i]);
    } else {
      square[i] = unpack(raw[i]);
    }
  });
}

__global__ void __launch_bounds__(kTransposeLanes* kTransposeLanes)
    fp8_transpose_kernel(const Fp8Transpose op) {
  vendor::wait_for_earlier_kernels();
  __shared__ float factors[kTransposeTile];
  // By the result's row and chunk. The chunks of a row are permuted, to spread them over the banks.
  __shared__ Raw<u8> tile[kTransposeTile][kTransposeLanes];
  const int x = threadIdx.x, y = threadIdx.y, thread = y * kTransposeLanes + x;
  const u32 tiles_across = u32(ceil_div(op.width, kTransposeTile));
  const i64 first_row = i64(blockIdx.x / tiles_across) * kTransposeTile;
  const i64 first_column = i64(blockIdx.x % tiles_across) * kTransposeTile;

  if (thread < kTransposeTile) {
    const i64 row = first_row + thread;
    factors[thread] = row < op.rows ? op.factor(row, op.result.scale[0]) : 0.f;
  }
  Floats square[kChunk];
  const i64 row = first_row + y * kChunk, column = first_column + x * kChunk;
  if (op.source == op.kCodes) {
    load_square<u8>(op, row, column, square);
  } else if (op.source == op.kBf16) {
    load_square<bf16>(op, row, column, square);
  } else if (op.source == op.kFp16) {
    load_square<fp16>(op, row, column, square);
  } else {
    load_square<float>(op, row, column, square);
  }
  __syncthreads();

  for_chunk([&](int j) {
    Floats turned;
    for_chunk([&](int i) { turned[i] = square[i][j] * factors[y * kChunk + i]; });
    tile[x * kChunk + j][y ^ x] = pack_fp8(turned);
  });
  __syncthreads();

  const i64 new_width = op.padded_rows(), new_column = first_row + x * kChunk;
  for_chunk([&](int i) {
    const int in_tile = i * kTransposeLanes + y;
    const i64 new_row = first_column + in_tile;
    if (new_row < op.width && new_column < new_width) {
      store(op.result.codes + new_row * new_width + new_column, Span<kWhole>{},
            tile[in_tile][x ^ (in_tile / kChunk)]);
    }
  });
}

}  // namespace dsops::gpu
