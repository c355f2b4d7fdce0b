// csrc/gpu/cluster.cuh for the emulator, whose blocks have one shared memory between them.
#pragma once

#include "gpu/vendor.cuh"

namespace dsops::vendor {

struct Letter {
  float value[4];
};

inline u32 cluster_size() { return emulator::team; }
inline u32 cluster_rank() { return blockIdx.x % emulator::team; }
inline u32 cluster_index() { return blockIdx.x / emulator::team; }
inline u32 cluster_count() { return gridDim.x / emulator::team; }
inline void prefetch_range(const void*, const void*) {}
inline void open_mail(u64 (&)[2]) {}

inline void exchange_mail(Letter own, Letter* tray, u64 (&)[2], int) {
  tray[cluster_rank()] = own;
  emulator::wait(emulator::cluster);
}

}  // namespace dsops::vendor
