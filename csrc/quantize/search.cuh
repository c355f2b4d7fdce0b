// A thread takes a group, which it reads several times from the cache.
#pragma once

#include "gpu/chunk.cuh"
#include "quantize/search.h"

namespace dsops::gpu {

constexpr int kSearchThreads = 128;

// The search is large, so it is compiled once, and learns x's dtype when it runs.
struct AnySearch {
  Search<float> search;  // of its x, only the strides count
  Scales x;
};

__global__ void __launch_bounds__(kSearchThreads) search_kernel(const AnySearch any) {
  vendor::wait_for_earlier_kernels();
  const Search<float>& op = any.search;
  const i64 index = i64(blockIdx.x) * kSearchThreads + threadIdx.x;
  if (index >= op.layout.groups()) return;
  const Group group = op.layout.group(index);
  const Scales x = any.x + op.layout.offset(op.x.strides, index, group);
  const float* const importance =
      op.importance.data ? op.layout.start(op.importance, index, group) : nullptr;
  search_group(op, index, [=](i64 i) { return x[i]; }, importance);
}

}  // namespace dsops::gpu
