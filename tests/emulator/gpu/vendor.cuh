// csrc/gpu/vendor.cuh for the emulator.
#pragma once

#include "common/base.h"

#define DSOPS_DEVICE inline
#define DSOPS_DEVICE_PASS

namespace dsops::vendor {

constexpr int kWarp = 32;

inline void wait_for_earlier_kernels() {}
inline void let_next_kernel_start() {}
inline void prefetch_to_l2(const void*) {}
inline int multiprocessors() { return 1; }
inline void store_four(u32* to, const u32* words) {
  if (u64(to) % 16) __builtin_trap();
  std::memcpy(to, words, 16);
}
inline void forget(u32&) {}
inline float shuffle(float x, int lane) { return emulator::shuffle(x, lane); }
inline float shuffle_xor(float x, int mask) { return shuffle(x, emulator::thread % kWarp ^ mask); }
inline float multiply(float a, float b) { return a * b; }
inline u64 wide_product(u32 a, u32 b) { return u64(a) * b; }
inline float exp2(float x) { return x < -126.f ? 0.f : std::exp2(x); }
inline float reciprocal(float x) { return 1.f / x; }

inline u32 low_bytes(u32 a, u32 b, u32 c, u32 d) {
  return (a & 255) | (b & 255) << 8 | (c & 255) << 16 | d << 24;
}

inline void unpack_fp16(u32 pair, float& low, float& high) {
  low = as<_Float16>(u16(pair));
  high = as<_Float16>(u16(pair >> 16));
}

inline u32 pack_fp16(float low, float high) {
  return as<u16>(_Float16(low)) | u32(as<u16>(_Float16(high))) << 16;
}

}  // namespace dsops::vendor
