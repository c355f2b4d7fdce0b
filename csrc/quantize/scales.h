// The scales of a quantized tensor, which may have any of the three dtypes.
#pragma once

#include "common/maths.h"

namespace dsops {

struct Scales {
  enum Dtype { kFp32, kFp16, kBf16 };
  void* data;
  Dtype dtype;

  DSOPS_FN int size() const { return dtype == kFp32 ? 4 : 2; }

  DSOPS_FN Scales operator+(i64 count) const {
    return {static_cast<u8*>(data) + count * size(), dtype};
  }

  DSOPS_FN float operator[](i64 index) const {
    if (dtype == kFp32) return static_cast<const float*>(data)[index];
    const u32 bits = static_cast<const u16*>(data)[index];
    return dtype == kFp16 ? fp16_value(bits) : from_bits(bits << 16);
  }

  // What would be read back if this were stored.
  DSOPS_FN float rounded(float scale) const {
    if (dtype == kFp32) return scale;
    if (dtype == kFp16) return fp16_value(round_to_fp16(scale));
    return from_bits(round_to_bf16(scale) << 16);
  }

  DSOPS_FN void store(i64 index, float scale) const {
    if (dtype == kFp32) {
      static_cast<float*>(data)[index] = scale;
    } else {
      static_cast<u16*>(data)[index] =
          u16(dtype == kFp16 ? round_to_fp16(scale) : round_to_bf16(scale));
    }
  }
};

DSOPS_FN constexpr Scales::Dtype scales_dtype(float) { return Scales::kFp32; }
DSOPS_FN constexpr Scales::Dtype scales_dtype(fp16) { return Scales::kFp16; }
DSOPS_FN constexpr Scales::Dtype scales_dtype(bf16) { return Scales::kBf16; }

}  // namespace dsops
