#include "pointwise/activations.h"
#include "pointwise/map.h"

namespace dsops {

template <bool Erf>
struct Geglu : Arity<2, 1> {
  DSOPS_FN Results operator()(float gate, float up, float, u32) const {
    return {gate * gelu_normal<Erf>(gate).cdf * up};
  }
};

template <bool Erf>
struct GegluGradient : Arity<3, 3> {
  DSOPS_FN Results operator()(float gate, float up, float dy, u32) const {
    const auto [dgate, dup, y] = gated_gradient(Erf ? kGeluErf : kGeluTanh, gate, up, dy);
    return {dgate, dup, y};
  }
};

DSOPS_EXPORT(geglu, "gate") {
  if (args.flag("erf")) return map<T>(args, Geglu<true>{}, {"gate", "up"}, {"y"});
  map<T>(args, Geglu<false>{}, {"gate", "up"}, {"y"});
}

DSOPS_EXPORT(geglu_backward, "gate") {
  const char *const inputs[] = {"gate", "up", "dy"}, *const outputs[] = {"dgate", "dup", "y"};
  if (args.flag("erf")) return map<T>(args, GegluGradient<true>{}, inputs, outputs);
  map<T>(args, GegluGradient<false>{}, inputs, outputs);
}

}  // namespace dsops
