#include "gpu/launch.cuh"
#include "rotary/exports.h"
#include "rotary/kernels.cuh"

namespace dsops {
using namespace gpu;

template <class T>
void run(const Rotary<T>& op, const Call& call) {
  const i64 per_row = ceil_div(op.pairs, kChunk) + ceil_div(op.dim - 2 * op.pairs, 2 * kChunk);
  bool aligned = true;
  for (const Rotated<T>& part : op.parts) {
    aligned &= whole_chunks(op.dim, part.x, part.y) && whole_chunks(op.pairs, part.cos, part.sin);
  }
  const auto blocks = [&](int part) {
    return ceil_div(op.parts[part].rows * per_row, kRotaryThreads);
  };
  launch(!aligned        ? rotary_kernel<T, kPart, true>
         : op.per_column ? rotary_kernel<T, kWhole, true>
                         : rotary_kernel<T, kWhole, false>,
         {blocks(0) + blocks(1), dim3(kRotaryThreads)},
         RotaryGrid<T>{op, per_row, divisor(per_row), blocks(0)}, call);
}

}  // namespace dsops
