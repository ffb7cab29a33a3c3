// The maximum and the sum of exponentials of part of a row, and what follows from those of all of
// it. `Real` is float or double.
#ifndef EF_CUDA_COMMON_STATISTICS_CUH
#define EF_CUDA_COMMON_STATISTICS_CUH

#include "cuda/common/reduce.cuh"
#include "math/lse.h"

// sum = the sum of exp(z - base_of(maximum)). A NaN makes the maximum NaN, and +inf the sum.
template <typename Real> struct Summary { Real maximum = -INFINITY, sum = 0; };

// -inf - -inf would be NaN, where a part that is wholly masked should count for nothing.
template <typename Real> __device__ __forceinline__ Real base_of(Real maximum) {
    return maximum == -INFINITY ? 0 : maximum;
}

// Two lanes that merge each other's parts get the same bits. With a positive `scale`, the maxima
// are those of z / scale.
template <typename Real>
__device__ __forceinline__ Summary<Real> merge(Summary<Real> a, Summary<Real> b, Real scale = 1) {
    const Real maximum = maximum_or_nan(a.maximum, b.maximum), base = base_of(maximum);
    return {maximum, rounded_product(a.sum, exponential((a.maximum - base) * scale)) +
                         rounded_product(b.sum, exponential((b.maximum - base) * scale))};
}

// `remainder` may be null.
template <typename Real>
__device__ __forceinline__ void write_lse(Summary<Real> whole, Real *lse, Real *remainder) {
    const bool finite = isfinite(whole.maximum);
    const Real log_sum = log(whole.sum), rounded = finite ? whole.maximum + log_sum : whole.maximum;
    *lse = rounded;
    if (remainder) *remainder = finite ? EF_LSE_REMAINDER(whole.maximum, log_sum, rounded) : 0;
}

#endif
