// From codes as they are stored to wgmma's first operand, in four instructions for each pair.
//
// Of every eight columns, lane t of a quad needs columns 2t and 2t + 1. It picks their bits into
// the halves of a word, and masks them so that each half reads as a T that is linear in its code.
// One multiply-add makes that exactly code / kUnit, and another applies the scale and the offset.
//
// In fp16 the bits go below 1024, where the last bit is worth 1. bf16 has too few digits for that,
// but its subnormals and first normal numbers count from 0 to 255 in steps of 2^-133.
#pragma once

#include "linear/hopper/instructions.cuh"
#include "linear/op.h"

namespace dsops::hopper {

// Each word is a pair of T. A half becomes ((bits & mask) ^ flip) * factor + addend.
struct Decoding {
  u32 mask, flip, factor, addend;
  float unit;  // scales are multiplied by this, which also keeps small ones normal in fp16
};

DSOPS_FN constexpr Decoding decoding(fp16, Format format) {
  // The factors are 1/4 and 1/64, as the high nibble stays 16 times too large: less 258 and 18.
  if (format == kInt4) return {0x00f0000f, 0x64806408, 0x24003400, 0xcc80dc08, 4.f};
  if (format == kInt8) return {0x00ff00ff, 0x64806480, 0x24002400, 0xcc80cc80, 64.f};
  return {0xbf80bf80, 0, 0x3c003c00, 0, 256.f};
}

DSOPS_FN constexpr Decoding decoding(bf16, Format format) {
  // The factors are 2^127 and 2^123: less 1/8.
  if (format == kInt4) return {0x00f0000f, 0x00800008, 0x7d007f00, 0xbe00be00, 64.f};
  if (format == kInt8) return {0x00ff00ff, 0x00800080, 0x7f007f00, 0xc000c000, 64.f};  // less 2
  return {0x87f087f0, 0, 0x7b807b80, 0, 1.f};                                          // 2^120
}

// How far an fp8's exponent and digits lie below those of T.
DSOPS_FN constexpr int fp8_shift(fp16) { return 7; }
DSOPS_FN constexpr int fp8_shift(bf16) { return 4; }

template <class T, Format Q>
struct Decoder {
  u32 picks, factor;

  DSOPS_DEVICE Decoder() {
    const int t = threadIdx.x % 4;
    const int two_bytes = t * 0x2222 + (Q == kFp8 ? 0x9180 : 0x1100);
    picks = vendor::kept(Q == kInt4 ? t * 0x1111 : two_bytes);
    // Given a constant, nvcc loads it into a register again for nearly every use.
    factor = __shfl_xor_sync(0xffffffffu, decoding(T{}, Q).factor + t, 1) - (t ^ 1);
  }

  // This lane's pair of the eight columns whose codes start at `codes`. `factors` holds the scale
  // in its low half and the offset in its high half.
  DSOPS_DEVICE u32 operator()(const u32* codes, u32 factors) const {
    constexpr Decoding kHow = decoding(T{}, Q);
    u32 pair = pick_bytes_or_signs(codes[0], codes[Q == kInt4 ? 0 : 1], picks);
    if (Q == kFp8) pair <<= fp8_shift(T{});
    pair = vendor::mask_and_flip(pair, kHow.mask, kHow.flip);
    pair = vendor::fma_pairs(T{}, pair, factor, kHow.addend);
    return vendor::fma_pairs(T{}, pair, half_twice<0>(factors), half_twice<1>(factors));
  }
};

}  // namespace dsops::hopper
