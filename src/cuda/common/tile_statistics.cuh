// Softmax statistics as the tensor-core kernels hold them: by lanes, and by tiles of a row.
#ifndef EF_CUDA_COMMON_TILE_STATISTICS_CUH
#define EF_CUDA_COMMON_TILE_STATISTICS_CUH

#include "backend/softmax.h"
#include "cuda/common/statistics.cuh"

using Statistic = Summary<float>;

__device__ __forceinline__ Statistic shuffle_xor(Statistic own, int distance) {
    return {shuffle_xor(own.maximum, distance), shuffle_xor(own.sum, distance)};
}

template <int Lanes> __device__ __forceinline__ Statistic merge_lanes(Statistic own) {
    return reduce_lanes<Lanes>(own, [](Statistic a, Statistic b) { return merge(a, b); });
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
    const auto at = [=](const ef_matrix &matrix) {
        if (!matrix.dtype) return static_cast<float *>(nullptr);
        return reinterpret_cast<float *>(matrix.data) + batch * matrix.batch_stride +
               row * matrix.row_stride;
    };
    if (normalization.lse.dtype)
        write_lse(whole, at(normalization.lse), at(normalization.lse_remainder));
}

#endif
