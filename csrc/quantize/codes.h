// Reads a quantized tensor whose rows are as wide as the op's first array.
#pragma once

#include "api/args.h"
#include "quantize/op.h"

namespace dsops {

static Layout read_layout(Args& args, i64 rows) {
  const i64 format = args.integer("format", kInt8, kInt8, kFp8), width = args.width();
  const i64 size = lesser(args.integer("group_size", 128, 1, 1ll << 62), width);
  if (format == kInt4 && size % 2 && size < width) {
    refuse("group_size is %lld; int4 needs an even one, as it packs pairs", size);
  }
  const i64 groups = width ? ceil_div(width, size) : 0;
  return {rows,
          width,
          size,
          groups,
          divisor(groups),
          format == kInt4 ? 4 : 8,
          format == kFp8,
          groups * size == width};
}

static inline void read_scales(Args& args, const char* name, float*& scales, i64 count) {
  scales = static_cast<float*>(args.dense(name, {DSOPS_FP32}, count));
}

static inline void read_scales(Args& args, const char* name, Scales& scales, i64 count) {
  const dsops_dtype dtype = args.view(name, {DSOPS_FP32, DSOPS_FP16, DSOPS_BF16})->dtype;
  scales.data = args.dense(name, {dtype}, count);
  scales.dtype = dtype == DSOPS_FP32   ? Scales::kFp32
                 : dtype == DSOPS_FP16 ? Scales::kFp16
                                       : Scales::kBf16;
}

struct CodeNames {
  const char *data = "data", *scale = "scale", *offset = "offset";
};

// Reads the layout, the codes and the scales.
template <class Op>
static void read_codes(Args& args, Op& op, i64 rows, bool may_have_offset, CodeNames names = {}) {
  const Layout& layout = op.layout = read_layout(args, rows);
  const dsops_dtype dtype = layout.bits == 8 && !layout.floating ? DSOPS_INT8 : DSOPS_UINT8;
  op.data =
      static_cast<u8*>(args.dense(names.data, {dtype}, layout.rows * layout.bytes(layout.width)));
  read_scales(args, names.scale, op.scale, layout.groups());
  if (may_have_offset && !layout.floating) {
    op.offset =
        static_cast<float*>(args.dense(names.offset, {DSOPS_FP32}, layout.groups(), kOptional));
  }
}

}  // namespace dsops
