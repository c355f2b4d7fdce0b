// Codes as the tensor cores take them: pairs of T.
#pragma once

#include "gpu/chunk.cuh"
#include "gpu/matrix.cuh"
#include "linear/op.h"

#if defined(DSOPS_HAS_TENSOR_CORES)

namespace dsops::gpu {

template <class T>
DSOPS_DEVICE u32 twice(float x) {
  return pack<T>(filled(x)).word[0];
}

// From this number on, T's last bit is worth 1.
DSOPS_DEVICE float whole_steps(fp16) { return 1024.f; }
DSOPS_DEVICE float whole_steps(bf16) { return 128.f; }

// Turns a lane's codes into weights, a chunk at a time.
template <class T, Format Q>
struct Decoder {
  float scale, offset;

  DSOPS_DEVICE Raw<T> operator()(const u32 (&codes)[4], int chunk) const {
    Floats w;
#pragma unroll
    for (int j = 0; j < kChunk; j += 2) {
      const u32 word = codes[2 * chunk + j / 4], byte = j % 4;
      if constexpr (Q == kFp8) {  // one bit to the right, it is an fp16 of a 256th the size
        const u32 high = vendor::pick_bytes(word, 0, 0x1404 + byte * 0x1010);
        vendor::unpack_fp16((high & 0x80008000u) | (high >> 1 & 0x3f803f80u), w[j], w[j + 1]);
        w[j] *= 256.f * scale, w[j + 1] *= 256.f * scale;
      } else {  // in the last bits of 2^23, a byte needs no conversion
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const u32 bits = vendor::pick_bytes(word ^ 0x80808080u, 0x4b000000u, 0x7440 + byte + i);
          w[j + i] = (from_bits(bits) - (8388608.f + 128.f)) * scale + offset;
        }
      }
    }
    return pack<T>(w);
  }

  DSOPS_DEVICE static Raw<T> in_order(const Raw<T>& x) { return x; }
};

// Nibbles come too fast for fp32, so this works on pairs of T: those of columns j and j + 4.
// So the scale and offset are rounded to T, which is about as much error as rounding the weight.
template <class T>
struct Decoder<T, kInt4> {
  float scale, offset;

  DSOPS_DEVICE static Raw<T> unscaled(u32 word) {
    const u32 eight = twice<T>(whole_steps(T{}) + 8.f), less = twice<T>(-whole_steps(T{}) - 8.f);
    Raw<T> w;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const u32 biased = vendor::mask_and_flip(word >> 4 * j, 0x000f000fu, eight);
      w.word[j] = vendor::fma_pairs(T{}, biased, twice<T>(1.f), less);
    }
    return w;
  }

  DSOPS_DEVICE Raw<T> operator()(const u32 (&codes)[4], int chunk) const {
    Raw<T> w = unscaled(codes[chunk]);
#pragma unroll
    for (u32& pair : w.word) pair = vendor::fma_pairs(T{}, pair, twice<T>(scale), twice<T>(offset));
    return w;
  }

  DSOPS_DEVICE static Raw<T> in_order(const Raw<T>& x) {
    const auto pair = [&](int j) {
      return vendor::pick_bytes(x.word[j / 2], x.word[j / 2 + 2], j % 2 ? 0x7632 : 0x5410);
    };
    return {{pair(0), pair(1), pair(2), pair(3)}};
  }
};

}  // namespace dsops::gpu

#endif
