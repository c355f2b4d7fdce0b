#include "pointwise/activations.h"
#include "pointwise/map.h"

namespace dsops {

struct Swiglu : Arity<2, 1> {
  DSOPS_FN Results operator()(float gate, float up, float, u32) const { return {silu(gate) * up}; }
};

struct SwigluGradient : Arity<3, 3> {
  DSOPS_FN Results operator()(float gate, float up, float dy, u32) const {
    const float s = sigmoid(gate);
    return {dy * up * (s * (1.f + gate * (1.f - s))), dy * (gate * s), gate * s * up};
  }
};

DSOPS_EXPORT(swiglu, "gate") { map<T>(args, Swiglu{}, {"gate", "up"}, {"y"}); }

DSOPS_EXPORT(swiglu_backward, "gate") {
  map<T>(args, SwigluGradient{}, {"gate", "up", "dy"}, {"dgate", "dup", "y"});
}

}  // namespace dsops
