// The online softmax: a running maximum and sum for each query, while tiles of keys go past.
#ifndef EF_CUDA_ATTENTION_ONLINE_SOFTMAX_CUH
#define EF_CUDA_ATTENTION_ONLINE_SOFTMAX_CUH

#include "backend/attention.h"
#include "cuda/common/tile_statistics.cuh"

// exp(scale s - m) is one multiply-add and a power of two, with m log2(e) rounded beforehand. Past
// this size that rounding would show, so m is subtracted first.
constexpr float largest_folded_offset = 128;

// The factor that brings a sum of exp(score - partial) times values to a maximum of `whole`.
__device__ __forceinline__ float rebase(float partial, float whole) {
    return exponential(partial - base_of(whole));
}

// A row that sees nothing has an output of 0.
__device__ __forceinline__ float normalizer(Statistic whole) {
    return whole.sum == 0 ? 0 : reciprocal(whole.sum);
}

// The online softmax of a thread's two rows. Each lane sums only its own columns.
struct OnlineSoftmax {
    Statistic rows[2];
    float factors[2];            // that bring earlier sums to the latest maxima
    float slopes[2], offsets[2]; // the latest scores' exponents are slope * score - offset

    // Takes in the maxima of scale * scores.
    template <int Count>
    __device__ __forceinline__ void observe(float (&scores)[Count], float scale) {
        raise_maxima(scores, scale);
        if (__any_sync(~0u, has_huge_maximum())) subtract_huge_maxima(scores, scale);
    }

    // A row whose scores are all under its `least` keeps its maximum.
    template <int Count>
    __device__ __forceinline__ void raise_maxima(const float (&scores)[Count], float scale,
                                                 const float *least = nullptr) {
        float peaks[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
        for (int i = 4; i < Count; i++) peaks[i % 4] = maximum_or_nan(peaks[i % 4], scores[i]);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float peak = max_lanes<4>(maximum_or_nan(peaks[2 * half], peaks[2 * half + 1]));
            if (least && peak < least[half]) peak = -INFINITY;
            peak = maximum_or_nan(rows[half].maximum, __fmul_rn(peak, scale));
            factors[half] = rebase(rows[half].maximum, peak);
            rows[half] = {peak, rows[half].sum * factors[half]};
            slopes[half] = scale * log2_e;
            offsets[half] = base_of(peak) * log2_e;
        }
    }

    __device__ __forceinline__ bool has_huge_maximum() const {
        return fmaxf(fabsf(offsets[0]), fabsf(offsets[1])) > largest_folded_offset;
    }

    // Leaves other rows exactly as they are, so that no row's bits depend on its neighbours.
    template <int Count>
    __device__ __forceinline__ void subtract_huge_maxima(float (&scores)[Count], float scale) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const bool huge = fabsf(offsets[half]) > largest_folded_offset;
            const float factor = huge ? scale : 1, base = huge ? rows[half].maximum : 0;
#pragma unroll
            for (int i = 0; i < Count; i++)
                if (i / 2 % 2 == half) scores[i] = __fmul_rn(scores[i], factor) - base;
            if (huge) slopes[half] = log2_e, offsets[half] = 0;
        }
    }

    template <int Count>
    __device__ __forceinline__ void exponentiate(float (&scores)[Count], int first = 0,
                                                 int end = Count) {
#pragma unroll
        for (int i = first; i < end; i++) {
            const int half = i / 2 % 2;
            scores[i] = power_of_two(fmaf(scores[i], slopes[half], -offsets[half]));
            rows[half].sum += scores[i];
        }
    }

    template <int Count> __device__ __forceinline__ void rescale(float (&sums)[Count]) const {
        // The maxima soon stop rising, but for narrow heads the vote costs more than it saves.
        if (Count > 32 && __all_sync(~0u, factors[0] == 1 && factors[1] == 1)) return;
#pragma unroll
        for (int i = 0; i < Count; i++) sums[i] *= factors[i / 2 % 2];
    }
};

// Returns the factor that brings the row's sums of values to its new maximum.
__device__ __forceinline__ float add_sink(const ef_heads &sinks, int head, Statistic &row) {
    const float keys_maximum = row.maximum;
    row = merge(row, {load_element<float>(sinks.data, sinks.dtype, head * sinks.head_stride), 1});
    return rebase(keys_maximum, row.maximum);
}

#endif
