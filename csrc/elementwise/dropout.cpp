#include "pointwise/map.h"

namespace dsops {

// With one input and the same seed, this is its own gradient.
template <int Inputs>
struct Dropout : Arity<Inputs, 1, true> {
  static constexpr bool kTakesBias = Inputs == 2;
  int threshold;  // p * 2^24
  float gain;     // 1 / (1 - p)

  DSOPS_FN Results operator()(float x, float residual, float, u32 word) const {
    return {x * (int(word >> 8) >= threshold ? gain : 0.f) + residual};
  }
};

template <int Inputs>
static Dropout<Inputs> dropout(Args& args) {
  const double p = args.number("p", 0, 0, 1);
  if (p > 0) args.view("seed", {DSOPS_INT64});  // with none, every element would be dropped
  return {{}, int(__builtin_nearbyint(p * (1 << 24))), p < 1 ? float(1 / (1 - p)) : 0.f};
}

DSOPS_EXPORT(bias_dropout_add, "x") { map<T>(args, dropout<2>(args), {"x", "residual"}, {"y"}); }

DSOPS_EXPORT(dropout_backward, "dy") { map<T>(args, dropout<1>(args), {"dy"}, {"dx"}); }

}  // namespace dsops
