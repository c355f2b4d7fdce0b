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
  launch(fp8_largest_scales_kernel, {kFp8ScratchSize, dim3(512)}, op, call);
  const i64 tiles = ceil_div(op.rows, kTransposeTile) * ceil_div(op.width, kTransposeTile);
  const auto kernel = op.source == op.kCodes  ? fp8_transpose_kernel<u8>
                      : op.source == op.kBf16 ? fp8_transpose_kernel<bf16>
                                              : fp8_transpose_kernel<float>;
  launch(kernel, {tiles, dim3(kTransposeLanes, kTransposeLanes)}, op, call);
}

}  // namespace dsops
