// What a file in elementwise/ includes. Such a file is compiled once for each backend.
#pragma once

#include "api/args.h"
#if defined(DSOPS_CPU)
#include "pointwise/cpu.h"
#else
#include "pointwise/gpu.h"
#endif

namespace dsops {

// Applies a formula to the arrays of these names. If it takes a `bias`, that is optional, and is
// added to the first input. A third output is optional too.
template <class T, class Formula>
void map(Args& args, Formula formula, const char* const (&inputs)[Formula::kInputs],
         const char* const (&outputs)[Formula::kOutputs]) {
  Pointwise<T, Formula> op{};
  op.formula = formula;
  op.width = args.width();
  op.size = args.rows() * op.width;
  op.by_width = divisor(op.width);
  op.is_dense = true;
  for (int n = 0; n < Formula::kInputs; ++n) {
    op.in[n] = args.input<T>(inputs[n]);
    op.is_dense &= op.in[n].strides.are_dense(op.width);
  }
  for (int n = 0; n < Formula::kOutputs; ++n) {
    op.out[n] = args.output<T>(outputs[n], n == 2 ? kOptional : kRequired);
  }
  if (Formula::kTakesBias) op.bias = args.per_column("bias");
  op.seed = Formula::kRandom ? args.seed() : nullptr;
  args.launch(op);
}

}  // namespace dsops
