#pragma once

#include "api/args.h"
#include "rotary/op.h"

namespace dsops {

// The rows of [seq, width] or [batch, seq, width], repeated for each head of x. With `dims` 1 in
// place of 2, the view has no last dimension.
static Strides for_each_head(const char* name, const dsops_view& view, int dims,
                             const dsops_view& x, bool heads_first) {
  const int seq = heads_first ? 2 : 1, has_batch = view.ndim - dims;
  if ((has_batch != 0 && has_batch != 1) || view.shape[has_batch] != x.shape[seq]) {
    refuse("%s has another shape; expected it to start with [seq] or [batch, seq]", name);
  }
  int64_t shape[4] = {has_batch ? view.shape[0] : 1, 1, 1, dims == 2 ? width_of(view) : 1};
  int64_t strides[4] = {stride(view, 0), 0, 0, stride(view, view.ndim - 1)};
  shape[seq] = x.shape[seq];
  strides[seq] = stride(view, has_batch);
  return broadcast(name, {view.data, view.dtype, 4, shape, strides}, x);
}

template <class T>
static void read_part(Args& args, Rotary<T>& op, Rotated<T>& part, const char* input,
                      const char* output) {
  const dsops_dtype dtype = args.first().dtype;
  const dsops_view& x = *args.view(input, {dtype});
  if (x.ndim != 4 || x.shape[3] != args.width())
    refuse("%s has another shape; expected four dimensions, the last of %lld", input, args.width());
  part.x = {static_cast<const T*>(x.data), broadcast(input, x, x)};
  part.y = static_cast<T*>(args.dense(output, {dtype}, elements(x)));
  part.rows = elements(x) ? elements(x) / x.shape[3] : 0;

  const bool heads_first = args.flag("heads_first");
  const dsops_view* positions = args.view("positions", {DSOPS_INT64}, kOptional);
  if (positions) {
    part.positions = {static_cast<const i64*>(positions->data),
                      for_each_head("positions", *positions, 1, x, heads_first)};
  }
  const dsops_view& cos = *args.view("cos", {dtype, DSOPS_FP32});
  op.per_column = args.flag("per_column");
  op.interleaved = args.flag("interleaved");
  if (op.per_column && width_of(cos) % 2) refuse("per_column needs an even number of angles");
  op.pairs = width_of(cos) >> op.per_column;
  if (2 * op.pairs > args.width()) {
    refuse("cos has %lld columns; expected at most %lld", width_of(cos),
           args.width() / 2 << op.per_column);
  }
  op.most_positions = cos.ndim ? cos.shape[0] : 0;
  const auto table = [&](const char* name) -> TableRows {
    const dsops_view& view = *args.view(name, {dtype, DSOPS_FP32});
    if (width_of(view) != width_of(cos) ||
        (positions && (view.ndim != 2 || view.shape[0] != op.most_positions))) {
      refuse(
          "%s has another shape; expected that of cos, with two dimensions if there are positions",
          name);
    }
    return {{view.data, view.dtype == DSOPS_FP32},
            positions ? broadcast(name, view, view) : for_each_head(name, view, 2, x, heads_first)};
  };
  part.cos = table("cos");
  part.sin = table("sin");
}

template <class T>
static void launch_rotary(Args& args, Rotary<T>& op) {
  op.dim = args.width();
  op.sign = args.number("sign", 1, -1, 1);
  args.launch(op, op.parts[0].rows + op.parts[1].rows == 0);
}

DSOPS_EXPORT(rotary, "x") {
  Rotary<T> op{};
  read_part(args, op, op.parts[0], "x", "y");
  launch_rotary(args, op);
}

DSOPS_EXPORT(rotary_qk, "q") {
  Rotary<T> op{};
  read_part(args, op, op.parts[0], "q", "q_out");
  read_part(args, op, op.parts[1], "k", "k_out");
  launch_rotary(args, op);
}

}  // namespace dsops
