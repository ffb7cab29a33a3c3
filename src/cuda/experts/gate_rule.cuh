// The two factors of an ef_gate_rule.
#ifndef EF_CUDA_EXPERTS_GATE_RULE_CUH
#define EF_CUDA_EXPERTS_GATE_RULE_CUH

#include "backend/experts.h"
#include "cuda/common/pointwise.cuh"

// Replaces each gate by its factor. The slopes are those below the limit.
template <typename Real, int Width>
__device__ __forceinline__ void activate_gates(const ef_gate_rule &rule,
                                               Fragment<Real, 1, Width> &gates,
                                               Fragment<Real, 1, Width> &slopes) {
    const Real limit = rule.limit, scale = rule.scale, inverse = 1 / scale;
    update(gates, [=](Real z) { return (z > limit ? limit : z) * scale; });
    activate_with_slope(gates, slopes, rule.activation);
    update(gates, [=](Real a) { return a * inverse; });
}

template <typename Real>
__device__ __forceinline__ Real factor_of_value(const ef_gate_rule &rule, Real value) {
    const Real limit = rule.limit;
    return (fabs(value) > limit ? copysign(limit, value) : value) + Real(rule.offset);
}

#endif
