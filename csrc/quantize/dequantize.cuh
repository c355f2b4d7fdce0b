// Nothing is reduced, so chunks follow the flat index of the output, and its stores are aligned.
#pragma once

#include "quantize/chunks.cuh"
#include "quantize/op.h"

namespace dsops::gpu {

constexpr int kDequantizeThreads = 256;

// A table's entry for the group of each element of the chunk at `index`.
template <class Entries>
DSOPS_DEVICE Floats for_each_element(const Layout& layout, Entries table, i64 index,
                                     Span<kPart> span) {
  const i64 row = index / layout.width, column = index - row * layout.width;
  const i64 group = column / layout.group_size;
  table = table + (row * layout.groups_per_row + group);
  // Where in this chunk the current row and group end.
  const auto capped = [](i64 distance) { return int(lesser<i64>(distance, kChunk)); };
  const int width = capped(layout.width), size = capped(layout.group_size);
  int row_end = capped(layout.width - column);
  int group_end = lesser(row_end, capped((group + 1) * layout.group_size - column));

  Floats entries = filled(table[0]);
  if (size == kChunk && (row_end == kChunk || row_end == group_end)) {  // one end at most
    const float next = span.has(group_end) ? table[1] : 0.f;
    for_chunk([&](int j) { entries[j] = j < group_end ? entries[j] : next; });
    return entries;
  }
  span.each([&](int j) {
    if (j == group_end) {
      row_end += j == row_end ? width : 0;
      group_end = lesser(row_end, j + size);
      table = table + 1;
    }
    entries[j] = table[0];
  });
  return entries;
}

// The chunk at a flat index. With kWhole, every group is full and consists of whole chunks.
template <class Op, Fit F>
DSOPS_DEVICE Floats dequantized(const Op& op, i64 index, Span<F> span) {
  const Layout& layout = op.layout;
  Raw<u8> codes{};
  if (layout.bits == 8) {
    codes = load(op.data + index, span);
  } else if (F == kWhole || layout.width % 2 == 0) {
    codes = resized<kChunk>(load<4>(op.data + index / 2, nibble_bytes(span)));
  } else {  // each row ends in a spare nibble
    i64 row = index / layout.width, row_end = (row + 1) * layout.width;
    span.each([&](int j) {
      if (index + j == row_end) ++row, row_end += layout.width;
      const i64 nibble = index + j + row;
      codes.word[0] |= (op.data[nibble >> 1] >> (nibble & 1) * 4 & 15u) << 4 * j;
    });
  }

  Floats scale, offset = filled(0.f), x;
  if constexpr (F == kWhole) {
    scale = filled(op.scale[index / layout.group_size]);
    if (op.offset) offset = filled(op.offset[index / layout.group_size]);
  } else {
    scale = for_each_element(layout, op.scale, index, span);
    if (op.offset) offset = for_each_element(layout, op.offset, index, span);
  }

  if (layout.floating) {
    x = unpack_fp8(codes);
    for_chunk([&](int j) { x[j] *= scale[j]; });
  } else if (layout.bits == 8) {
    for_chunk([&](int j) { x[j] = decode<8>(extract(codes, j), scale[j], offset[j]); });
  } else {
    for_chunk([&](int j) { x[j] = decode<4>(codes.word[0] >> 4 * j, scale[j], offset[j]); });
  }
  return x;
}

template <class T, Fit F>
__global__ void __launch_bounds__(kDequantizeThreads) dequantize_kernel(const Dequantize<T> op) {
  vendor::wait_for_earlier_kernels();
  const i64 size = op.layout.rows * op.layout.width;
  const i64 index = (i64(blockIdx.x) * kDequantizeThreads + threadIdx.x) * kChunk;
  if (index >= size) return;
  const Span<F> span = leading<F>(size - index);
  store(op.x + index, span, pack<T>(dequantized(op, index, span)));
}

}  // namespace dsops::gpu
