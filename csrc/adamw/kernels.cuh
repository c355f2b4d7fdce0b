#pragma once

#include "adamw/op.h"
#include "common/random.h"
#include "gpu/chunk.cuh"

namespace dsops::gpu {

constexpr int kAdamWThreads = 256;

// Elements to a thread: 16 bytes of each moment, so that a warp's accesses have no gaps.
template <class M>
constexpr int kAdamWElements = 16 / sizeof(M);

template <int N, class T, Fit F>
DSOPS_DEVICE void store_leading(T* p, Span<F> span, const Floats& x) {
  store(p, span, resized<N>(pack<T>(x)));
}

// The tensors travel as the kernel's argument, which may hold 4 KiB.
template <class T, class M>
struct AdamWBatch {
  static constexpr int kMost = 53;
  AdamWSettings settings;
  int count;
  u32 first_block[kMost];
  AdamWTensor<T, M> tensors[kMost];
};

template <class T, class M>
__global__ void __launch_bounds__(kAdamWThreads) adamw_kernel(const AdamWBatch<T, M> batch) {
  vendor::wait_for_earlier_kernels();
  constexpr int N = kAdamWElements<M>;
  int which = 0;
#pragma unroll
  for (int stride = 32; stride > 0; stride /= 2) {
    const int later = which + stride;
    if (later < batch.count && batch.first_block[later] <= blockIdx.x) which = later;
  }
  const AdamWTensor<T, M> tensor = batch.tensors[which];
  const i64 index = (i64(blockIdx.x - batch.first_block[which]) * kAdamWThreads + threadIdx.x) * N;
  if (index >= tensor.size) return;

  const auto update = [&](auto span) {
    const auto get = [&](const auto* p) {
      return unpack(resized<kChunk>(load<N>(p + index, span)));
    };
    const Floats gradient = get(tensor.gradient);
    Floats parameter = get(tensor.parameter), mean = get(tensor.mean), square = get(tensor.square);
    const AdamWStep step(batch.settings, tensor);
    u32 words[4] = {};
    if (may_dither(tensor.parameter) && batch.settings.stochastic) {
      philox(step.seed, index / 8, words);
      if (N < kChunk && index % 8) words[0] = words[2], words[1] = words[3];
    }
    const auto put = [&](auto* p, Floats x) {
      if (may_dither(p) && batch.settings.stochastic) {
        for_chunk([&](int j) { x[j] = dithered(p, x[j], words[j / 2] >> j % 2 * 16); });
      }
      store_leading<N>(p + index, span, x);
    };
    for_chunk([&](int j) {
      mean[j] = step.mean(mean[j], gradient[j]);
      square[j] = step.square(square[j], gradient[j]);
    });
    put(tensor.mean, mean);
    put(tensor.square, square);
    if (tensor.largest_square) {
      const Floats old = get(tensor.largest_square);
      for_chunk([&](int j) { square[j] = step.largest(old[j], square[j]); });
      put(tensor.largest_square, square);
    }
    for_chunk([&](int j) { parameter[j] = step.parameter(parameter[j], mean[j], square[j]); });
    put(tensor.parameter, parameter);
  };
  const u64 addresses = u64(tensor.parameter) | u64(tensor.gradient) | u64(tensor.mean) |
                        u64(tensor.square) | u64(tensor.largest_square);
  if (addresses % 16 == 0 && index + N <= tensor.size) {
    update(Span<kWhole>{});
  } else {
    update(leading<kPart>(tensor.size - index));
  }
}

}  // namespace dsops::gpu
