// Each row's cross entropy with its target class, as torch defines it, and optionally its gradient.
#pragma once

#include "common/rows.h"

namespace dsops {

template <class T>
struct CrossEntropy {
  Rows<T> logits;
  const i64* target;
  Table weight;        // of each class; may be null
  const float* dloss;  // this and dlogits are null, or neither is
  float* loss;
  T* dlogits;  // may be the logits themselves
  i64 rows, width, ignore_index;
  float smoothing;
  float cap;      // logits count as cap * tanh(logit / cap), unless it is 0
  float per_cap;  // 1 / cap

  DSOPS_FN float capped(float logit) const { return cap * hyperbolic_tangent(logit * per_cap); }
  DSOPS_FN float slope_of_cap(float z) const { return (cap - z) * per_cap * (cap + z) * per_cap; }
  DSOPS_FN float per_class() const { return smoothing * reciprocal(float(width)); }
};

// y = x * factor, rounded once. x is a gradient that the fused loss has summed in fp32.
template <class T>
struct ScaleGradient {
  const float *x, *factor;
  T* y;
  i64 size;
};

template <class T>
void run(const CrossEntropy<T>&, const Call&);
template <class T>
void run(const ScaleGradient<T>&, const Call&);

// Sums over a row, of its logits z less the largest.
enum LossSum {
  kExponentials,  // e^z
  kOfTarget,      // the target's z alone
  kWeighted,      // weight * z, if there is smoothing
  kWeights,       // weight, likewise
  kLossSums
};

// The gradient for a logit is of_exponential * e^z - of_weight * weight, less of_target for the
// target.
struct RowLoss {
  float loss, of_exponential, of_weight, of_target;

  template <class Op>
  DSOPS_FN RowLoss(const Op& op, const float (&sums)[kLossSums], float target_weight, float dloss) {
    const float log_sum = logarithm(sums[kExponentials]);
    const float hard = (1.f - op.smoothing) * target_weight, soft = op.per_class();
    loss = hard * (log_sum - sums[kOfTarget]) + soft * (sums[kWeights] * log_sum - sums[kWeighted]);
    of_exponential = dloss * (hard + soft * sums[kWeights]) / sums[kExponentials];
    of_weight = dloss * soft;
    of_target = dloss * hard;
  }
};

}  // namespace dsops
