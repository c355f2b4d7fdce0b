// The product on Hopper, for any number of rows, from the codes as they are stored.
//
// wgmma takes its first operand from registers, so the weights play that part: each lane decodes
// the codes that it is to hold, and the kernel computes y transposed. The rows of x are wgmma's
// n, which can be as small as 8, so one design serves decoding and long prompts.
//
// A block has three kinds of warp, which meet only at the barriers of a ring of stages:
// - one starts the tensor copies of codes and x (load.cuh);
// - three convert the scales (load.cuh);
// - eight decode and multiply (multiply.cuh).
//
// If there are enough tiles, each block stays and takes several, and loads the next while it writes
// one. It may hand a tile that it has begun to the next block. Otherwise each tile's width is
// split, and the parts are added in a fixed order.
#pragma once

#include "linear/hopper/op.h"
#if defined(DSOPS_DEVICE_PASS)
#include "linear/hopper/load.cuh"
#include "linear/hopper/multiply.cuh"
#endif

namespace dsops::hopper {

template <class T, class S>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_linear_kernel(const __grid_constant__ Product<T> op) {
#if defined(DSOPS_DEVICE_PASS)
  extern __shared__ __align__(1024) u8 stages[];
  const Ring<S> ring{stages};
  const int warp = __shfl_sync(0xffffffffu, threadIdx.x / vendor::kWarp, 0);
  if (threadIdx.x == 0) {
    for (Ring<S> each = ring; each.parity == 0; each.advance()) {
      init_barrier(each.is_full(), 1 + S::kFillingLanes);  // the first is for the copies
      init_barrier(each.is_free(), kMultiplyingThreads);
    }
    show_barriers_to_copies();
  }
  prefetch_first_steps<S>(op);
  __syncthreads();
  vendor::wait_for_earlier_kernels();
  vendor::let_next_kernel_start();

  if (warp < kMultiplyingWarps) {
    if constexpr (S::kRows > 128) grow_registers<224>();
    multiply_and_write<T>(op, ring, warp);
  } else {
    if constexpr (S::kRows > 128) shrink_registers<56>();
    if (warp == kMultiplyingWarps) {
      copy_codes_and_x(op, ring);
    } else {
      fill_factors(op, ring, warp - kMultiplyingWarps - 1);
    }
  }
#endif
}

__global__ void lower_flags_kernel(const HandOver op) {
  vendor::let_next_kernel_start();
  vendor::wait_for_earlier_kernels();
  op.flags[threadIdx.x] = 0;
}

}  // namespace dsops::hopper
