// From arch 9.0 on, a cluster of blocks can share a row that is too wide for one of them.
#pragma once

#include "gpu/cluster.cuh"

namespace dsops::gpu {

constexpr int kMostInTeam = 8;

// The blocks that share a row. Unless `MayBeMany`, or if the launch names no cluster, it is one.
// Every thread of a kernel makes one Team, and takes part in each `combine`.
template <bool MayBeMany>
class Team {
 public:
  DSOPS_DEVICE static int size() { return MayBeMany ? vendor::cluster_size() : 1; }
  DSOPS_DEVICE static int rank() { return MayBeMany ? vendor::cluster_rank() : 0; }
  DSOPS_DEVICE static u32 index() { return MayBeMany ? vendor::cluster_index() : blockIdx.x; }
  DSOPS_DEVICE static u32 count() { return MayBeMany ? vendor::cluster_count() : gridDim.x; }

  DSOPS_DEVICE Team() {
    if (size() > 1) vendor::open_mail(mail().arrivals);
  }

  // Combines the blocks' values, in a fixed order. Between two calls there must be a barrier of
  // the block: then no block is more than a round ahead of another, and two trays are enough.
  template <int N, class Combine>
  DSOPS_DEVICE void combine(float (&values)[N], Combine with) {
    if (size() == 1) return;
    auto& tray = mail().trays[round_ & 1];
    vendor::Letter own{};
#pragma unroll
    for (int n = 0; n < N; ++n) own.value[n] = values[n];
    vendor::exchange_mail(own, tray, mail().arrivals, round_++);
#pragma unroll
    for (int n = 0; n < N; ++n) values[n] = tray[0].value[n];
#pragma unroll 1
    for (int block = 1; block < size(); ++block) {
#pragma unroll
      for (int n = 0; n < N; ++n) values[n] = with(values[n], tray[block].value[n]);
    }
  }

 private:
  struct Mail {
    vendor::Letter trays[2][kMostInTeam];
    u64 arrivals[2];
  };

  DSOPS_DEVICE static Mail& mail() {
    __shared__ Mail of_block;
    return of_block;
  }

  int round_ = 0;
};

}  // namespace dsops::gpu
