// What the quantizers and the fp8 casts both do to a chunk.
#pragma once

#include "gpu/chunk.cuh"
#include "quantize/fp8.h"

namespace dsops::gpu {

// The bits of a float's size order as integers do, so the largest needs no unpacking.
struct Reach {
  u32 top = 0;  // those bits, at the top of the word

  template <class T>
  DSOPS_DEVICE void widen(const Raw<T>& raw) {
#pragma unroll
    for (const u32 word : raw.word) {
      top = max(top, word << 1);
      if (sizeof(T) == 2) top = max(top, word << 17);
    }
  }

  // +inf if any element was not finite.
  template <class T>
  DSOPS_DEVICE float value() const {
    return at_most(unpack(Raw<T>{{top >> 1}})[4 / sizeof(T) - 1], infinity());
  }
};

DSOPS_DEVICE u32 pack_fp8(float a, float b, float c, float d) {
#if defined(DSOPS_HAS_FP8)
  return vendor::pack_fp8(a, b) | vendor::pack_fp8(c, d) << 16;
#else
  return vendor::low_bytes(to_fp8(a), to_fp8(b), to_fp8(c), to_fp8(d));
#endif
}

DSOPS_DEVICE Raw<u8> pack_fp8(const Floats& x) {
  return {{pack_fp8(x[0], x[1], x[2], x[3]), pack_fp8(x[4], x[5], x[6], x[7])}};
}

DSOPS_DEVICE Floats unpack_fp8(const Raw<u8>& codes) {
  Floats x;
#if defined(DSOPS_HAS_FP8)
#pragma unroll
  for (int j = 0; j < kChunk; j += 2) vendor::unpack_fp8(u16(extract(codes, j)), x[j], x[j + 1]);
#else
  for_chunk([&](int j) { x[j] = from_fp8(extract(codes, j)); });
#endif
  return x;
}

}  // namespace dsops::gpu
