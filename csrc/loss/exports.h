#pragma once

#include "api/args.h"
#include "loss/op.h"

namespace dsops {

template <class T>
static CrossEntropy<T> cross_entropy_of(Args& args) {
  CrossEntropy<T> op{args.input<T>("logits")};
  op.rows = args.rows();
  op.width = args.width();
  if (op.rows && !op.width) refuse("logits has no classes; expected at least one");
  op.target = static_cast<i64*>(args.dense("target", {DSOPS_INT64}, op.rows));
  op.weight = args.per_column("weight");
  op.loss = static_cast<float*>(args.dense("loss", {DSOPS_FP32}, op.rows));
  op.ignore_index = args.integer("ignore_index", -100, -(1ll << 53), 1ll << 53);
  op.smoothing = args.number("label_smoothing", 0, 0, 1);
  op.cap = args.number("softcap", 0, 0, 1e30);
  op.per_cap = op.cap == 0.f ? 0.f : 1.f / op.cap;
  return op;
}

DSOPS_EXPORT(cross_entropy, "logits") { args.launch(cross_entropy_of<T>(args)); }

DSOPS_EXPORT(cross_entropy_backward, "logits") {
  CrossEntropy<T> op = cross_entropy_of<T>(args);
  op.dloss = static_cast<float*>(args.dense("dloss", {DSOPS_FP32}, op.rows));
  op.dlogits = args.output<T>("dlogits");
  args.launch(op);
}

DSOPS_EXPORT(scale_gradient, "y") {
  ScaleGradient<T> op{};
  op.size = args.rows() * args.width();
  op.x = static_cast<float*>(args.dense("x", {DSOPS_FP32}, op.size));
  op.factor = static_cast<float*>(args.dense("factor", {DSOPS_FP32}, 1));
  op.y = args.output<T>("y");
  args.launch(op);
}

}  // namespace dsops
