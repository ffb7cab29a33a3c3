// An online softmax that lets a row's maximum go stale. Any reference near the maximum gives the
// same result, so a row keeps its own until some score passes that by a margin. Most steps then
// need no shuffle and rescale nothing, which matters since a warpgroup's softmax must fit into the
// time of the other's GEMMs.
#ifndef EF_CUDA_ATTENTION_SM90_LAZY_SOFTMAX_CUH
#define EF_CUDA_ATTENTION_SM90_LAZY_SOFTMAX_CUH

#include "cuda/attention/online_softmax.cuh"

struct LazySoftmax : OnlineSoftmax {
    static constexpr float margin = 5.5f;     // so that a weight is under 2^8, also in f16
    float limits[2] = {-INFINITY, -INFINITY}; // the least scores, before the scale, that pass it

    // Whether a score of the warp may have reached its limit. Hopper takes the maximum of three
    // integers at once, and a float's bits order it against a limit that is not negative.
    template <int Count>
    __device__ __forceinline__ bool is_outgrown_by(const float (&scores)[Count]) const {
        static_assert(Count % 8 == 0);
        const auto bits = [&](int i) { return __float_as_int(scores[i]); };
        int peaks[4];
#pragma unroll
        for (int i = 0; i < 4; i++) peaks[i] = max(bits(i), bits(i + 4));
#pragma unroll
        for (int first = 8; first < Count; first += 8)
#pragma unroll
            for (int i = 0; i < 4; i++)
                peaks[i] = __vimax3_s32(peaks[i], bits(first + i), bits(first + i + 4));
        bool passes = false;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int limit = __float_as_int(limits[half]);
            passes |= limit < 0 || max(peaks[2 * half], peaks[2 * half + 1]) >= limit;
        }
        return __any_sync(~0u, passes);
    }

    // Only rows that have reached their limits change, so no row's bits depend on its neighbours.
    // Beside a huge maximum the margin would be lost in rounding, so that one is kept exact.
    template <int Count>
    __device__ __forceinline__ void observe(float (&scores)[Count], float scale) {
        raise_maxima(scores, scale, limits);
#pragma unroll
        for (int half = 0; half < 2; half++)
            limits[half] = fabsf(offsets[half]) > largest_folded_offset
                               ? -INFINITY
                               : (rows[half].maximum + margin) * reciprocal(scale);
        if (__any_sync(~0u, has_huge_maximum())) subtract_huge_maxima(scores, scale);
    }
};

#endif
