#pragma once

#include "api/args.h"
#include "fp8/op.h"

namespace dsops {

static void* aligned_array(Args& args, const char* name, dsops_dtype dtype, i64 rows, i64 width,
                           Need need = kRequired) {
  if (width % kFp8Multiple) {
    refuse("%s has %lld columns; expected a multiple of %d", name, width, kFp8Multiple);
  }
  void* const data = args.dense(name, {dtype}, rows * width, need);
  if (u64(data) % 16) refuse("%s is not aligned to 16 bytes", name);
  return data;
}

static Fp8Rows fp8_output(Args& args, const char* codes, const char* scale, i64 rows, i64 width) {
  return {static_cast<u8*>(aligned_array(args, codes, DSOPS_UINT8, rows, width)),
          static_cast<float*>(args.dense(scale, {DSOPS_FP32}, rows))};
}

DSOPS_EXPORT(fp8_gate_backward, "gate") {
  Fp8GateBackward op{};
  op.rows = args.rows();
  op.width = args.width();
  const auto input = [&](const char* name) {
    return static_cast<bf16*>(aligned_array(args, name, DSOPS_BF16, op.rows, op.width));
  };
  op.gate = input("gate");
  op.up = input("up");
  op.dy = input("dy");
  op.y = fp8_output(args, "codes", "scale", op.rows, op.width);
  op.gradients = fp8_output(args, "gradient_codes", "gradient_scale", op.rows, 2 * op.width);
  op.activation = int(args.integer("activation", kSilu, kSilu, kGeluErf));
  args.launch(op);
}

static void launch_transpose(Args& args, Fp8Transpose op) {
  op.scale = static_cast<float*>(args.dense("scale", {DSOPS_FP32}, op.rows));
  op.scratch = static_cast<float*>(args.dense("scratch", {DSOPS_FP32}, kFp8ScratchSize));
  op.result = fp8_output(args, "new_codes", "new_scale", op.width, op.padded_rows());
  args.launch(op, op.rows == 0 || op.width == 0);
}

DSOPS_EXPORT(fp8_transpose, "scale") {
  Fp8Transpose op{Fp8Transpose::kCodes};
  op.first_rows = op.rows = args.rows() * args.width();
  op.width = width_of(*args.view("codes", {DSOPS_UINT8}));
  op.first = aligned_array(args, "codes", DSOPS_UINT8, op.rows, op.width);
  op.other_scale = static_cast<float*>(args.dense("other_scale", {DSOPS_FP32}, op.rows));
  op.sign = args.flag("is_second") ? -1.f : 1.f;
  launch_transpose(args, op);
}

DSOPS_EXPORT(fp8_transpose_weights, "first") {
  const dsops_dtype dtype = args.view("first", {DSOPS_FP32, DSOPS_BF16})->dtype;
  Fp8Transpose op{dtype == DSOPS_FP32 ? Fp8Transpose::kFp32 : Fp8Transpose::kBf16};
  op.first_rows = args.rows();
  op.width = args.width();
  op.first = aligned_array(args, "first", dtype, op.first_rows, op.width);
  op.second = aligned_array(args, "second", dtype, op.first_rows, op.width, kOptional);
  if (op.second && op.first_rows % kFp8Multiple) {
    refuse("first has %lld rows; expected a multiple of %d", op.first_rows, kFp8Multiple);
  }
  op.rows = op.second ? 2 * op.first_rows : op.first_rows;
  launch_transpose(args, op);
}

}  // namespace dsops
