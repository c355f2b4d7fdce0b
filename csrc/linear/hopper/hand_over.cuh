// Passes the sums of a tile that one block has begun to the next block, which finishes it. That
// goes on adding where the first stopped, so the result has the same bits as from one block.
#pragma once

#include "linear/hopper/schedule.cuh"

namespace dsops::hopper {

// A lane's first four sums among those that this block leaves.
template <class S>
DSOPS_DEVICE float4* sums_left_by(const HandOver& hand_over, u32 block) {
  return reinterpret_cast<float4*>(hand_over.sums + block * (S::kRows * kTileFeatures)) +
         threadIdx.x;
}

template <class S>
DSOPS_DEVICE void give_sums(const HandOver& hand_over, const Sums<S>& sums) {
  float4* const to = sums_left_by<S>(hand_over, blockIdx.x);
#pragma unroll
  for (int eighth = 0; eighth < S::kRows / 8; ++eighth) {
    const float* const four = sums + 4 * eighth;
    __stcg(to + eighth * kMultiplyingThreads, make_float4(four[0], four[1], four[2], four[3]));
  }
  sync_first_threads<kMultiplyingThreads>();
  if (threadIdx.x == 0) raise_flag(hand_over.flags + blockIdx.x);
}

// The block before started no later than this one, and waited for nobody before it gave them.
template <class S>
DSOPS_DEVICE void take_sums(const HandOver& hand_over, Sums<S>& sums) {
  wait_for_flag(hand_over.flags + blockIdx.x - 1);
  const float4* const from = sums_left_by<S>(hand_over, blockIdx.x - 1);
#pragma unroll
  for (int eighth = 0; eighth < S::kRows / 8; ++eighth) {
    const float4 loaded = __ldcg(from + eighth * kMultiplyingThreads);
    float* const four = sums + 4 * eighth;
    four[0] = loaded.x, four[1] = loaded.y, four[2] = loaded.z, four[3] = loaded.w;
  }
}

}  // namespace dsops::hopper
