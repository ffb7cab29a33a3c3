// The maximum and the sum of exponentials of part of a row, and what follows from those of all of
// it.
#ifndef EF_CUDA_KERNELS_HOPPER_STATISTICS_CUH
#define EF_CUDA_KERNELS_HOPPER_STATISTICS_CUH

#include "cuda/kernels/pointwise_math.cuh"

// sum = the sum of exp(z - base_of(maximum)). A NaN makes the maximum NaN, and +inf the sum.
struct Statistic {
    float maximum = -INFINITY, sum = 0;
};

// -inf - -inf would be NaN, where a part that is wholly masked should count for nothing.
__device__ __forceinline__ float base_of(float maximum) {
    return maximum == -INFINITY ? 0 : maximum;
}

// Unfused, so that two lanes that merge each other's parts get the same bits.
__device__ __forceinline__ Statistic merge(Statistic a, Statistic b) {
    const float maximum = maximum_or_nan(a.maximum, b.maximum), base = base_of(maximum);
    return {maximum, __fadd_rn(__fmul_rn(a.sum, exponential(a.maximum - base)),
                               __fmul_rn(b.sum, exponential(b.maximum - base)))};
}

// Over each aligned group of `Lanes` lanes.
template <int Lanes> __device__ __forceinline__ Statistic merge_lanes(Statistic own) {
#pragma unroll
    for (int distance = 1; distance < Lanes; distance *= 2)
        own = merge(own, {__shfl_xor_sync(~0u, own.maximum, distance),
                          __shfl_xor_sync(~0u, own.sum, distance)});
    return own;
}

// A part holds exp(z - base) or, for a log-softmax, z - base. The result is that times x plus y.
// The two terms of a log-softmax have one sign, so rounding the first to 16 bits cancels nothing.
__device__ __forceinline__ float2 finishing_terms(const ef_normalization &normalization,
                                                  float part_maximum, Statistic row) {
    if (normalization.zero_masked_rows && row.maximum == -INFINITY) return {1, 0};
    const float below = part_maximum - row.maximum;
    if (normalization.log) return {1, below - logf(row.sum)};
    return {exponential(below) * reciprocal(row.sum), 0};
}

__device__ __forceinline__ void write_lse(const ef_normalization &normalization, int64_t batch,
                                          int64_t row, Statistic whole) {
    const auto write = [=](const ef_matrix &matrix, float value) {
        reinterpret_cast<float *>(
            matrix.data)[batch * matrix.batch_stride + row * matrix.row_stride] = value;
    };
    if (!normalization.lse.dtype) return;
    const bool finite = isfinite(whole.maximum);
    const float log_sum = logf(whole.sum), lse = finite ? whole.maximum + log_sum : whole.maximum;
    write(normalization.lse, lse);
    if (normalization.lse_remainder.dtype)
        write(normalization.lse_remainder, finite ? (whole.maximum - lse) + log_sum : 0);
}

#endif
