// A thread takes a group, which it reads several times from the cache.
#pragma once

#include "gpu/chunk.cuh"
#include "quantize/search.h"

namespace dsops::gpu {

constexpr int kSearchThreads = 128;

template <class T>
__global__ void __launch_bounds__(kSearchThreads) search_kernel(const Search<T> op) {
  vendor::wait_for_earlier_kernels();
  const i64 index = i64(blockIdx.x) * kSearchThreads + threadIdx.x;
  if (index >= op.layout.groups()) return;
  const Group group = op.layout.group(index);
  const T* const x = op.layout.start(op.x, index, group);
  const float* const importance =
      op.importance.data ? op.layout.start(op.importance, index, group) : nullptr;
  search_group(op, index, [=](i64 i) { return to_float(x[i]); }, importance);
}

}  // namespace dsops::gpu
