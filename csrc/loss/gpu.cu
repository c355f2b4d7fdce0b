#include "gpu/launch.cuh"
#include "loss/exports.h"
#include "loss/kernels.cuh"

namespace dsops {
using namespace gpu;

template <class T>
void run(const CrossEntropy<T>& op, const Call& call) {
  // A vocabulary is seldom narrow enough for one block, so whole chunks get no kernel of their own.
  const auto loose = cross_entropy_kernel<T, LooseRow<T>>;
  launch_rows(loose, loose, cross_entropy_kernel<T, WideRow<T>>, false, op, call);
}

}  // namespace dsops
