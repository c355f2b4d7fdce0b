// The product on Hopper's wgmma. launcher.cu is compiled only for arch 9.0a, and only if the build
// is for arch 9.0. The build then defines DSOPS_HAS_HOPPER_KERNELS.
#pragma once

#include "linear/op.h"

namespace dsops::hopper {

// Launches a kernel and returns true, if one suits the op and the GPU. T is fp16 or bf16.
template <class T>
bool try_launch(const Linear<T>& op, const Call& call);

}  // namespace dsops::hopper
