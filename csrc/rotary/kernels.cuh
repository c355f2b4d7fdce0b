#pragma once

#include "gpu/chunk.cuh"
#include "rotary/op.h"

namespace dsops::gpu {

constexpr int kRotaryThreads = 256;

// A thread takes two chunks of a row: eight pairs to rotate, or sixteen columns to copy.
template <class T>
struct RotaryGrid {
  Rotary<T> op;
  i64 threads_per_row;
  Divisor by_row;
  i64 first_blocks;  // those of the first part
};

// Without PerColumn, the op must not be.
template <class T, Fit F, bool PerColumn>
__global__ void __launch_bounds__(kRotaryThreads) rotary_kernel(const RotaryGrid<T> grid) {
  vendor::wait_for_earlier_kernels();
  const Rotary<T>& op = grid.op;
  const bool is_second = blockIdx.x >= grid.first_blocks;
  const Rotated<T>& part = op.parts[is_second];
  const i64 thread =
      (blockIdx.x - (is_second ? grid.first_blocks : 0)) * kRotaryThreads + threadIdx.x;
  const i64 row = grid.by_row.divide(thread);
  if (row >= part.rows) return;
  const i64 pair = (thread - row * grid.threads_per_row) * kChunk;
  const bool rotates = pair < op.pairs;

  // The columns where the two chunks start, and where the run that each belongs to ends.
  i64 first = 2 * pair, second = first + kChunk, first_end = 2 * op.pairs, second_end = first_end;
  if (!rotates) {
    first += 2 * (op.pairs - ceil_div(op.pairs, kChunk) * kChunk);
    second = first + kChunk;
    first_end = second_end = op.dim;
  } else if (!op.interleaved) {
    first = pair;
    second = op.pairs + pair;
    first_end = op.pairs;
  }
  const Span<F> first_span = leading<F>(first_end - first);
  const Span<F> second_span = leading<F>(second_end - second);
  const T* x = part.x[row];
  Raw<T> low = load(x + first, first_span);
  Raw<T> high = second < second_end ? load(x + second, second_span) : Raw<T>{};

  if (PerColumn && rotates && op.per_column && op.interleaved) {
    const i64 at = op.angles(part, row);
    const auto turn = [&](Raw<T>& chunk, i64 column, Span<F> span) {
      Floats v = unpack(chunk), cos = filled(not_a_number()), sin = cos;
      if (at >= 0) {
        cos = load_table<T>(part.cos.table, part.cos.strides(at) + column, span);
        sin = load_table<T>(part.sin.table, part.sin.strides(at) + column, span);
      }
#pragma unroll
      for (int j = 0; j < kChunk; j += 2)
        rotate_by_column(v.value + j, cos.value + j, sin.value + j, op.sign);
      chunk = pack<T>(v);
    };
    turn(low, first, first_span);
    if (second < second_end) turn(high, second, second_span);
  } else if (rotates) {
    const i64 at = op.angles(part, row);
    const Span<F> span = leading<F>(op.pairs - pair);
    Floats cos = filled(not_a_number()), sin = cos;
    const i64 cos_start = part.cos.strides(at) + pair, sin_start = part.sin.strides(at) + pair;
    const auto read_angles = [&](i64 cos_offset, i64 sin_offset) {
      if (at < 0) return;
      cos = load_table<T>(part.cos.table, cos_start + cos_offset, span);
      sin = load_table<T>(part.sin.table, sin_start + sin_offset, span);
    };
    read_angles(0, PerColumn ? op.sin_start(0) : 0);
    Floats a = unpack(low), b = unpack(high);
    if (op.interleaved) {
      for_chunk([&](int j) {
        Floats& half = j < kChunk / 2 ? a : b;
        rotate(half[2 * j % kChunk], half[2 * j % kChunk + 1], cos[j], op.sign * sin[j]);
      });
      low = pack<T>(a);
    } else {
      Floats turned;
      for_chunk([&](int j) { turned[j] = a[j] * cos[j] - b[j] * (op.sign * sin[j]); });
      low = pack<T>(turned);
      if (PerColumn && op.per_column) read_angles(op.cos_start(1), op.sin_start(1));
      for_chunk([&](int j) { b[j] = a[j] * (op.sign * sin[j]) + b[j] * cos[j]; });
    }
    high = pack<T>(b);
  }
  T* y = part.y + row * op.dim;
  store(y + first, first_span, low);
  if (second < second_end) store(y + second, second_span, high);
}

}  // namespace dsops::gpu
