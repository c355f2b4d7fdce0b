// csrc/gpu/matrix.cuh for the emulator.
#pragma once

#include "gpu/chunk.cuh"

#define DSOPS_HAS_TENSOR_CORES

namespace dsops::vendor {

template <class T>
float half_of(u32 pair, int which) {
  return gpu::to_float(T{u16(pair >> 16 * which)});
}

template <class T>
void multiply_tiles(T, float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  struct Fragments {
    u32 a[4], b[2];
  };
  const Fragments* lanes = emulator::gather(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  const int lane = emulator::thread % kWarp;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) {
      c[i] += half_of<T>(lanes[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2], k % 2) *
              half_of<T>(lanes[column * 4 + k % 8 / 2].b[k / 8], k % 2);
    }
  }
}

template <class T>
u32 fma_pairs(T, u32 a, u32 b, u32 c) {
  const auto at = [&](int i) { return fmaf(half_of<T>(a, i), half_of<T>(b, i), half_of<T>(c, i)); };
  return gpu::pack<T>({{at(0), at(1)}}).word[0];
}

inline u32 mask_and_flip(u32 a, u32 mask, u32 flip) { return (a & mask) ^ flip; }

inline u32 pick_bytes(u32 a, u32 b, u32 picks) {
  const auto byte = [&](int i) { return u32((u64(b) << 32 | a) >> 8 * (picks >> 4 * i & 7)); };
  return low_bytes(byte(0), byte(1), byte(2), byte(3));
}

template <class T>
T kept(T x) {
  return x;
}

inline void* shared_memory() { return emulator::shared_bytes.data(); }

inline void start_copy(void* to, const void* from, bool exists) {
  using Bytes = gpu::Raw<u8, 16>;
  *static_cast<Bytes*>(to) = exists ? *static_cast<const Bytes*>(from) : Bytes{};
}

inline void start_copy(float* to, const float* from) { *to = *from; }
inline void end_batch_of_copies() {}
inline void finish_copies(int) {}

}  // namespace dsops::vendor
