#pragma once

#include "linear/op.h"
#include "quantize/codes.h"

namespace dsops {

DSOPS_EXPORT(linear, "x") {
  const dsops_dtype dtype = args.first().dtype;
  const i64 features = width_of(*args.view("y", {dtype}));
  Linear<T> op{args.input<T>("x")};
  op.rows = args.rows();
  if (elements(*args.view("y", {dtype})) / (features ? features : 1) != op.rows && features) {
    refuse("y has another number of rows than x");
  }
  if (op.rows && features && !args.width()) refuse("x has no columns; expected at least one");
  op.y = static_cast<T*>(args.dense("y", {dtype}, op.rows * features));
  op.bias = args.table("bias", features);
  read_codes(args, op, features, true);
  args.launch(op, op.rows == 0 || features == 0);
}

}  // namespace dsops
