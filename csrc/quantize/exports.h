#pragma once

#include "quantize/codes.h"
#include "quantize/search.h"

namespace dsops {

DSOPS_EXPORT(quantize, "x") {
  Quantize<T> op{args.input<T>("x")};
  op.seed = args.seed();
  op.is_dense = op.x.strides.are_dense(args.width());
  read_codes(args, op, args.rows(), true);
  args.launch(op);
}

DSOPS_EXPORT(search_quantize, "x") {
  Search<T> op{args.input<T>("x")};
  if (const dsops_view* importance = args.view("importance", {DSOPS_FP32}, kOptional)) {
    if (width_of(*importance) != args.width()) refuse("importance has other columns than x");
    op.importance = {static_cast<const float*>(importance->data),
                     broadcast("importance", *importance, args.first())};
  }
  read_codes(args, op, args.rows(), true);
  if (op.layout.floating) refuse("format is fp8; expected int8 or int4");
  args.launch(op);
}

DSOPS_EXPORT(swiglu_quantize, "gate") {
  SwigluQuantize<T> op{args.input<T>("gate"), args.input<T>("up")};
  op.is_dense = op.x.strides.are_dense(args.width()) && op.other.strides.are_dense(args.width());
  read_codes(args, op, args.rows(), false);
  args.launch(op);
}

DSOPS_EXPORT(add_rms_norm_quantize, "x") {
  AddRmsNormQuantize<T> op{args.input<T>("x"), args.input<T>("residual"),
                           args.per_column("weight")};
  op.total = args.output<T>("total");
  op.rstd = static_cast<float*>(args.dense("scratch", {DSOPS_FP32}, args.rows()));
  op.eps = args.number("eps", 1e-6, 0, infinity());
  read_codes(args, op, args.rows(), false);
  args.launch(op);
}

DSOPS_EXPORT(dequantize, "x") {
  Dequantize<T> op{};
  op.x = args.output<T>("x");
  read_codes(args, op, args.rows(), true);
  args.launch(op);
}

}  // namespace dsops
