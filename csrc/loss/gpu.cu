#include "gpu/launch.cuh"
#include "loss/exports.h"
#include "loss/kernels.cuh"

namespace dsops {
using namespace gpu;

template <class T>
void run(const CrossEntropy<T>& op, const Call& call) {
  // With larger blocks fewer rows are under way, and more of each is in L2 for the second pass.
  const int chunks_per_thread = op.dlogits ? 16 : 32;
  launch(cross_entropy_kernel<T>, row_geometry(op.rows, op.width, chunks_per_thread, kLooseLanes),
         op, call);
}

template <class T>
void run(const ScaleGradient<T>& op, const Call& call) {
  launch(scale_gradient_kernel<T>, {ceil_div(op.size, kScaleThreads * kChunk), dim3(kScaleThreads)},
         op, call);
}

}  // namespace dsops
