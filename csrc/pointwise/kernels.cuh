#pragma once

#include "common/random.h"
#include "gpu/chunk.cuh"
#include "pointwise/op.h"

namespace dsops::gpu {

constexpr int kPointwiseThreads = 256;

// Chunks per thread: at least 32 bytes in flight.
template <class T, class Formula>
constexpr int kPointwiseChunks = Formula::kInputs * sizeof(T) < 4 ? 2 : 1;

// Chunks follow the flat index, so at an odd width one may run on into later rows. This gathers
// such a chunk. start_of(row) is where a row starts.
template <class T, class Start>
DSOPS_DEVICE Raw<T> load_across(Start start_of, i64 row, i64 column, i64 width, int count) {
  constexpr int kWords = kChunk * sizeof(T) / 4, kBits = 8 * sizeof(T);
  Raw<T> raw{};
#pragma unroll 1
  for (int j = 0; j < kChunk; ++j) {  // each element enters at the top, and the others move down
    const u32 next = j < count ? element_bits(start_of(row)[column]) : 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      raw.word[i] =
          u32((u64(i + 1 < kWords ? raw.word[i + 1] : next) << 32 | raw.word[i]) >> kBits);
    }
    if (++column == width) column = 0, ++row;
  }
  return raw;
}

template <Fit F, class T>
DSOPS_DEVICE Floats load_bias(const T* bias, i64 column, i64 width) {
  if (F == kWhole || column + kChunk <= width) {
    return unpack(load(bias + column, Span<F == kWhole ? kWhole : kLoose>{}));
  }
  Raw<T> raw{};
  for_chunk([&](int j) {
    insert(raw, j, bias[column]);
    column = column + 1 == width ? 0 : column + 1;
  });
  return unpack(raw);
}

template <class T, class Formula, Fit F>
__global__ void __launch_bounds__(kPointwiseThreads)
    pointwise_kernel(const Pointwise<T, Formula> op) {
  vendor::wait_for_earlier_kernels();
  constexpr int kChunks = kPointwiseChunks<T, Formula>;
  const auto each = [&](auto f) {
#pragma unroll
    for (int k = 0; k < kChunks; ++k) {
      const i64 index =
          ((i64(blockIdx.x) * kChunks + k) * kPointwiseThreads + threadIdx.x) * kChunk;
      if (index < op.size) f(k, index, leading<F>(op.size - index));
    }
  };

  Raw<T> raw[kChunks][3] = {};
  each([&](int k, i64 index, Span<F> span) {
    const T* from[Formula::kInputs];
#pragma unroll
    for (int n = 0; n < Formula::kInputs; ++n) from[n] = op.in[n].data + index;
    if (!op.is_dense) {
      const i64 row = op.by_width.divide(index), column = index - row * op.width;
      if (F != kWhole && column + kChunk > op.width) {
#pragma unroll
        for (int n = 0; n < Formula::kInputs; ++n) {
          const auto start_of = [&](i64 row) { return op.in[n][row]; };
          raw[k][n] = load_across<T>(start_of, row, column, op.width, span.count);
        }
        return;
      }
#pragma unroll
      for (int n = 0; n < Formula::kInputs; ++n) from[n] = op.in[n][row] + column;
    }
#pragma unroll
    for (int n = 0; n < Formula::kInputs; ++n) raw[k][n] = load(from[n], span);
  });
  each([&](int k, i64 index, Span<F> span) {
    u32 words[kChunk] = {};
    if (Formula::kRandom && op.seed) {
      philox(*op.seed, index / 4, words);
      philox(*op.seed, index / 4 + 1, words + 4);
    }
    Floats bias = filled(0.f);
    if (Formula::kTakesBias && op.bias.data) {
      const i64 column = index - op.by_width.divide(index) * op.width;
      bias = sizeof(T) == 4 || op.bias.is_fp32
                 ? load_bias<F>(static_cast<const float*>(op.bias.data), column, op.width)
                 : load_bias<F>(static_cast<const T*>(op.bias.data), column, op.width);
    }
    const Floats a = unpack(raw[k][0]), b = unpack(raw[k][1]), c = unpack(raw[k][2]);
    Floats out[3];
    for_chunk([&](int j) {
      const Results results = op.formula(a[j] + bias[j], b[j], c[j], words[j]);
      out[0][j] = results.first;
      out[1][j] = results.second;
      out[2][j] = results.third;
    });
#pragma unroll
    for (int n = 0; n < Formula::kOutputs; ++n) {
      if (n < 2 || op.out[n]) store(op.out[n] + index, span, pack<T>(out[n]));
    }
  });
}

}  // namespace dsops::gpu
