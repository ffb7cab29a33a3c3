// A warp's part in the contest of one row; see backend/sampling.h.
#ifndef EF_CUDA_ROWS_SAMPLING_COMPETE_CUH
#define EF_CUDA_ROWS_SAMPLING_COMPETE_CUH

#include "cuda/common/reduce.cuh"
#include "cuda/common/softcap.cuh"
#include "cuda/rows/sampling/parameters.h"
#include "math/sampling.h"

// Other warps raise it meanwhile. One that is out of date only costs time.
__device__ __forceinline__ uint64_t read_leader(const ef_sampling &sampling, int64_t row) {
    return *static_cast<volatile uint64_t *>(sampling.leaders + row);
}

// Each lane has the logits of the classes from EF_LANE_CLASSES * group on, as far as they exist.
__device__ __forceinline__ void compete_in_warp(const ef_sampling &sampling, uint64_t stream,
                                                int classes, int64_t row, int group,
                                                float (&logits)[EF_LANE_CLASSES], uint64_t leader) {
    const int first = EF_LANE_CLASSES * group;
    if (sampling.inner_scale != 0)
#pragma unroll
        for (float &z : logits) z = tanh_anywhere(2 * sampling.inner_scale * z);
#pragma unroll
    for (int j = 0; j < EF_LANE_CLASSES; j++)
        logits[j] =
            first + j < classes ? rounded_product(logits[j], sampling.outer_scale) : -INFINITY;

    constexpr int pairs = EF_LANE_CLASSES / 2;
    float uniforms[EF_LANE_CLASSES] = {};
    if (sampling.state.dtype)
        ef_draw_uniforms(&sampling, stream, classes, row, pairs * group, pairs, uniforms);
    unsigned long long best =
        ef_compete(&sampling, first, EF_LANE_CLASSES, logits, uniforms, leader);
    if (!__any_sync(~0u, best > leader)) return;
    best = reduce_lanes(best, [](auto a, auto b) { return max(a, b); });
    if (threadIdx.x % warp_threads == 0)
        atomicMax(reinterpret_cast<unsigned long long *>(sampling.leaders + row), best);
}

#endif
