#include "pointwise/activations.h"
#include "pointwise/map.h"

namespace dsops {

template <bool Erf>
struct Gelu : Arity<1, 1> {
  static constexpr bool kTakesBias = true;

  DSOPS_FN Results operator()(float x, float, float, u32) const {
    return {x * gelu_normal<Erf>(x).cdf};
  }
};

template <bool Erf>
struct GeluGradient : Arity<2, 1> {
  static constexpr bool kTakesBias = true;

  DSOPS_FN Results operator()(float x, float dy, float, u32) const {
    const Normal normal = gelu_normal<Erf>(x);
    return {dy * (normal.cdf + x * normal.density)};
  }
};

DSOPS_EXPORT(bias_gelu, "x") {
  if (args.flag("erf")) return map<T>(args, Gelu<true>{}, {"x"}, {"y"});
  map<T>(args, Gelu<false>{}, {"x"}, {"y"});
}

DSOPS_EXPORT(bias_gelu_backward, "x") {
  if (args.flag("erf")) return map<T>(args, GeluGradient<true>{}, {"x", "dy"}, {"dx"});
  map<T>(args, GeluGradient<false>{}, {"x", "dy"}, {"dx"});
}

}  // namespace dsops
