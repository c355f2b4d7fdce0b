#pragma once

#include "fp8/op.h"
#include "gpu/row.cuh"
#include "quantize/chunks.cuh"

namespace dsops::gpu {

// Each block finds the largest scale of some rows. The next kernel takes the largest of those.
__global__ void __launch_bounds__(kMaxThreads) fp8_largest_scales_kernel(const Fp8Transpose op) {
  vendor::wait_for_earlier_kernels();
  vendor::let_next_kernel_start();
  float largest[1] = {0.f};
#pragma unroll 1
  for (i64 row = blockIdx.x * blockDim.x + threadIdx.x; row < op.rows;
       row += kFp8ScratchSize * blockDim.x) {
    largest[0] = at_least(op.row_scale(row), largest[0]);
  }
  reduce_max(largest);
  if (threadIdx.x == 0) op.scratch[blockIdx.x] = largest[0];
}

// A block takes a square tile, and each of its threads a square of kChunk by kChunk elements.
constexpr int kTransposeLanes = kFp8Multiple, kTransposeTile = kTransposeLanes * kChunk;

template <class Element>
struct Square {
  Raw<Element> rows[kChunk] = {};

  DSOPS_DEVICE Square(const Fp8Transpose& op, i64 row, i64 column) {
    if (row >= op.rows || column >= op.width) return;
    const Element* from = op.row_at<Element>(row) + column;
    leading<kPart>(op.rows - row).each([&](int i) {
      rows[i] = load(from, Span<kWhole>{});
      from += op.width;
    });
  }

  DSOPS_DEVICE Floats scaled_row(int i, float factor) const {
    Floats values;
    if constexpr (sizeof(Element) == 1) {
      values = unpack_fp8(rows[i]);
    } else {
      values = unpack(rows[i]);
    }
    for_chunk([&](int j) { values[j] *= factor; });
    return values;
  }
};

template <class Element>
__global__ void __launch_bounds__(kTransposeLanes* kTransposeLanes, sizeof(Element) == 1 ? 6 : 2)
    fp8_transpose_kernel(const Fp8Transpose op) {
  vendor::wait_for_earlier_kernels();
  __shared__ float factors[kTransposeTile];
  // By the result's row and chunk. The chunks of a row are permuted, to spread them over the banks.
  __shared__ Raw<u8> tile[kTransposeTile][kTransposeLanes];
  const int x = threadIdx.x, y = threadIdx.y, thread = y * kTransposeLanes + x;
  const u32 tiles_across = u32(ceil_div(op.width, kTransposeTile));
  const i64 first_row = i64(blockIdx.x / tiles_across) * kTransposeTile;
  const i64 first_column = i64(blockIdx.x % tiles_across) * kTransposeTile;
  const Square<Element> square(op, first_row + y * kChunk, first_column + x * kChunk);

  if (thread < kTransposeTile) {
    static_assert(kFp8ScratchSize == vendor::kWarp);
    float largest[1] = {op.scratch[thread % vendor::kWarp]};
    const i64 row = first_row + thread, new_row = first_column + thread;
    const float weight = row < op.rows ? op.row_weight(row) : 0.f;
    reduce_lanes(largest, vendor::kWarp, Larger{});
    factors[thread] = largest[0] == 0.f ? 0.f : weight * reciprocal(largest[0]);
    if (first_row == 0 && new_row < op.width) op.result.scale[new_row] = largest[0];
  }
  __syncthreads();

  Raw<u8> columns[kChunk];
#pragma unroll
  for (int word = 0; word < 2; ++word) {
    const auto row = [&](int i) {
      return square.scaled_row(4 * word + i, factors[y * kChunk + 4 * word + i]);
    };
    const Floats a = row(0), b = row(1), c = row(2), d = row(3);
    for_chunk([&](int j) { columns[j].word[word] = pack_fp8(a[j], b[j], c[j], d[j]); });
  }
  for_chunk([&](int j) { tile[x * kChunk + j][y ^ x] = columns[j]; });
  __syncthreads();

  const i64 new_width = op.padded_rows(), new_column = first_row + x * kChunk;
  if (new_column >= new_width) return;
  u8* to = op.result.codes + (first_column + y) * new_width + new_column;
  const Span<kPart> new_rows = leading<kPart>((op.width - first_column) / kTransposeLanes);
  new_rows.each([&](int i) {
    const int in_tile = i * kTransposeLanes + y;
    store(to, Span<kWhole>{}, tile[in_tile][x ^ (in_tile / kChunk)]);
    to += kTransposeLanes * new_width;
  });
}

}  // namespace dsops::gpu
