// Merging the scores of parts of a row.
#ifndef EF_CUDA_ROWS_LOSS_SCORES_CUH
#define EF_CUDA_ROWS_LOSS_SCORES_CUH

#include "cuda/common/alarm.cuh"
#include "cuda/common/statistics.cuh"
#include "cuda/ptx/sm80.cuh"
#include "cuda/rows/loss/parameters.h"
#include "math/loss_formula.h"

// For one thread of each token.
__device__ __forceinline__ void check_label(const ef_loss_rule &rule, const ef_token &token) {
    if (token.counted && !ef_has_class(&rule, &token)) report_bad_label(rule.alarm);
}

// Never fused with a later subtraction, so that a score has the same bits wherever it is formed.
__device__ __forceinline__ ef_real rounded_score(const ef_loss_rule &rule, ef_real logit) {
    return rounded_product(rule.capped ? tanh(logit * ef_real(rule.inner_scale)) : logit,
                           ef_real(rule.outer_scale));
}

// What a 16-bit D will hold for an entry; or the entry itself, if that will not be a normal number.
__device__ __forceinline__ ef_real as_stored(ef_real entry, ef_dtype dtype) {
    if (element_size(dtype) > 2) return entry;
    const ef_real rounded = dtype == EF_BF16 ? widen<ef_real>(narrow<__nv_bfloat16>(entry))
                                             : widen<ef_real>(narrow<__half>(entry));
    return isfinite(rounded) && fabs(rounded) > (dtype == EF_BF16 ? 0x1p-126f : 0x1p-14f) ? rounded
                                                                                          : entry;
}

// The target's entry of a gradient outweighs the others, so where the row has a scale that makes up
// for the entry's rounding. Gives the factor that moves from the entries to the scale.
__device__ __forceinline__ ef_real rounding_of(ef_real entry, ef_dtype dtype) {
    return isfinite(entry) && entry != 0 ? entry / as_stored(entry, dtype) : 1;
}

// See ef_target_residuals.
__device__ __forceinline__ float residual_of(ef_real entry, ef_dtype dtype) {
    return isfinite(entry) ? entry - as_stored(entry, dtype) : 0;
}

__device__ __forceinline__ void keep_residual(const ef_loss_rows &rows, int64_t row,
                                              ef_real entry) {
    if (rows.residuals.dtype)
        reinterpret_cast<float *>(rows.residuals.data)[row] =
            residual_of(entry, rows.dlogits.dtype);
}

__device__ __forceinline__ ef_real target_entry(const ef_loss_rule &rule, const ef_token &token,
                                                const ef_coefficients &terms, ef_real score) {
    const ef_real below = (score - terms.lse) - terms.remainder;
    return ef_gradient_of(&terms, below, exponential(below), ef_label_weight(&rule, &token), true) *
           ef_cap_slope(score, ef_inverse_cap(&rule));
}

// Where the row has a scale, moves the rounding of the target's entry into it; see rounding_of.
__device__ __forceinline__ void make_target_exact(const ef_loss_rows &rows, int64_t row,
                                                  const ef_token &token, ef_real target_score,
                                                  bool leads, ef_coefficients &terms) {
    if (!rows.scales.dtype || rows.lse_is_given || !token.counted) return;
    const ef_real rounding =
        rounding_of(target_entry(rows.tokens.rule, token, terms, target_score), rows.dlogits.dtype);
    ef_scale_coefficients(&terms, 1 / rounding);
    if (leads) reinterpret_cast<ef_real *>(rows.scales.data)[row] *= rounding;
}

__device__ __forceinline__ ef_scores no_scores() { return {-INFINITY, 0, 0, 0, 0}; }

// Makes the sums relative to a new maximum, which is no smaller.
__device__ __forceinline__ void raise_maximum(ef_scores &scores, ef_real maximum) {
    const ef_real drop = fmax(scores.maximum - ef_shift_for(maximum), EF_NEGLIGIBLE);
    const ef_real factor = exponential(drop);
    scores.moment = (scores.moment + scores.sum * drop) * factor;
    scores.sum *= factor;
    scores.maximum = maximum;
}

// Gives every thread of a row group the same result. The whole block must call it, and it orders
// their earlier reads before their later writes.
template <typename Value, typename Combine>
__device__ __forceinline__ Value reduce_group(Value value, ef_row_group group, Combine combine) {
    constexpr int warp_bits = 5;
    const int end_bit = group.first_bit + group.bits;
    int bit = group.first_bit;
#pragma unroll 1
    for (; bit < min(end_bit, warp_bits); bit++)
        value = combine(value, shuffle_xor(value, 1 << bit));
    __syncwarp();
    if (bit == end_bit) return value;

    __shared__ Value of_thread[1 << EF_LOSS_BLOCK_BITS];
    __syncthreads(); // the previous reduction has been read
    of_thread[threadIdx.x] = value;
    __syncthreads();
    const int first = threadIdx.x & ~((1 << end_bit) - (1 << group.first_bit));
    value = of_thread[first];
#pragma unroll 3
    for (int other = 1 << bit; other < 1 << end_bit; other += 1 << bit)
        value = combine(value, of_thread[first + other]);
    return value;
}

// Likewise.
__device__ __forceinline__ ef_scores merge_group(ef_scores own, ef_details details,
                                                 ef_row_group group) {
    const auto add = [](ef_real a, ef_real b) { return a + b; };
    const ef_real maximum =
        reduce_group(own.maximum, group, [](ef_real a, ef_real b) { return fmax(a, b); });
    if (details.best)
        own.best = reduce_group(own.maximum == maximum ? own.best : INT64_MAX, group,
                                [](int64_t a, int64_t b) { return min(a, b); });
    raise_maximum(own, maximum);
    own.sum = reduce_group(own.sum, group, add);
    if (details.moment) own.moment = reduce_group(own.moment, group, add);
    if (details.score_sum) own.score_sum = reduce_group(own.score_sum, group, add);
    return own;
}

#endif
