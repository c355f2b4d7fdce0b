#pragma once

#include "linear/op.h"
#include "quantize/codes.h"

namespace dsops {

// Reads y, which has x's rows, and returns its number of features.
template <class T>
static i64 read_product(Args& args, T*& y) {
  const dsops_view& view = *args.view("y", {args.first().dtype});
  const i64 features = width_of(view);
  if (features && elements(view) / features != args.rows()) refuse("y has other rows than x");
  if (elements(view) && !args.width()) refuse("x has no columns; expected at least one");
  if (args.width() && features > (1ll << 60) / args.width()) refuse("y has too many columns");
  y = static_cast<T*>(args.dense("y", {view.dtype}, elements(view)));
  return features;
}

DSOPS_EXPORT(linear, "x") {
  Linear<T> op{args.input<T>("x")};
  op.features = read_product(args, op.y);
  op.rows = args.rows();
  op.experts.count = 1;
  op.bias = args.table("bias", op.features);
  if (const dsops_view* scratch = args.view("scratch", {DSOPS_FP32}, kOptional)) {
    op.scratch_size = elements(*scratch);
    op.scratch = static_cast<float*>(args.dense("scratch", {DSOPS_FP32}, op.scratch_size));
  }
  read_codes(args, op, op.features, true);
  args.launch(op, op.rows == 0 || op.features == 0);
}

DSOPS_EXPORT(expert_linear, "x") {
  Linear<T> op{args.input<T>("x")};
  op.features = read_product(args, op.y);
  op.rows = args.rows();
  const dsops_view& data = *args.view("data", {DSOPS_INT8, DSOPS_UINT8});
  if (data.ndim != 3 || data.shape[0] == 0 || data.shape[1] != op.features) {
    refuse("data has another shape than [experts, y's features, bytes]");
  }
  op.experts = {static_cast<i64*>(args.dense("experts", {DSOPS_INT64}, op.rows)), data.shape[0]};
  read_codes(args, op, op.experts.count * op.features, true);
  args.launch(op, op.rows == 0 || op.features == 0);
}

DSOPS_EXPORT(quantized_gated_linear, "x") {
  Linear<T> op{args.input<T>("x")};
  op.features = read_product(args, op.y);
  op.rows = args.rows();
  op.experts.count = 1;
  read_codes(args, op, op.features, true);
  read_codes(args, op.up, op.features, true, {"up_data", "up_scale", "up_offset"});
  if (op.up.scale.dtype != op.scale.dtype || !op.up.offset != !op.offset) {
    refuse("up_scale has another dtype than scale, or only one of the weights has an offset");
  }
  op.activation = int(args.integer("activation", kSilu, kSilu, kGeluErf));
  args.launch(op, op.rows == 0 || op.features == 0);
}

DSOPS_EXPORT(gated_linear, "x") {
  GatedLinear<T> op{args.input<T>("x")};
  op.features = read_product(args, op.y);
  op.rows = args.rows();
  op.width = args.width();
  op.gate = static_cast<T*>(args.dense("gate", {args.first().dtype}, op.features * op.width));
  op.up = static_cast<T*>(args.dense("up", {args.first().dtype}, op.features * op.width));
  op.activation = int(args.integer("activation", kSilu, kSilu, kGeluErf));
  args.launch(op, op.rows == 0 || op.features == 0);
}

}  // namespace dsops
