#include "fp8/exports.h"
#include "fp8/gate.cuh"
#include "fp8/transpose.cuh"
#include "gpu/launch.cuh"

namespace dsops {
using namespace gpu;

void run(const Fp8GateBackward& op, const Call& call) {
  launch(fp8_gate_backward_kernel, row_geometry(op.rows, op.width, kGateHeld), op, call);
}

void run(const Fp8Transpose& op, const Call& call) {
  launch(fp8_largest_scale_kernel, {1, dim3(kMaxThreads)}, op, call);
  const i64 tiles = ceil_div(op.rows, kTransposeTile) * ceil_div(op.width, kTransposeTile);
  launch(fp8_transpose_kernel, {tiles, dim3(kTransposeLanes, kTransposeLanes)}, op, call);
}

}  // namespace dsops
