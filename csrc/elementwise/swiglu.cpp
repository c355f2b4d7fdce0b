#include "pointwise/activations.h"
#include "pointwise/map.h"

namespace dsops {

struct Swiglu : Arity<2, 1> {
  DSOPS_FN Results operator()(float gate, float up, float, u32) const { return {silu(gate) * up}; }
};

struct SwigluGradient : Arity<3, 3> {
  DSOPS_FN Results operator()(float gate, float up, float dy, u32) const {
    const auto [dgate, dup, y] = gated_gradient(kSilu, gate, up, dy);
    return {dgate, dup, y};
  }
};

DSOPS_EXPORT(swiglu, "gate") { map<T>(args, Swiglu{}, {"gate", "up"}, {"y"}); }

DSOPS_EXPORT(swiglu_backward, "gate") {
  map<T>(args, SwigluGradient{}, {"gate", "up", "dy"}, {"dgate", "dup", "y"});
}

}  // namespace dsops
