// What the losses' kernels add to math/loss_formula.h.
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

__device__ __forceinline__ ef_real counted_weight(const ef_loss_rule &rule, const ef_token &token) {
    return ef_has_class(&rule, &token) ? ef_class_weight(&rule, token.label) : 0;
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

// Both are relative to the same maximum.
__device__ __forceinline__ void add_sums(ef_scores &scores, const ef_scores &more) {
    scores.sum += more.sum, scores.moment += more.moment, scores.score_sum += more.score_sum;
}

__device__ __forceinline__ ef_scores merge_scores(ef_scores a, ef_scores b) {
    if (b.maximum > a.maximum || (b.maximum == a.maximum && b.best < a.best)) a.best = b.best;
    const ef_real maximum = fmax(a.maximum, b.maximum);
    raise_maximum(a, maximum), raise_maximum(b, maximum);
    add_sums(a, b);
    return a;
}

// The same over threads, given reduce(value, neutral, combine) over those.
template <typename Reduce>
__device__ __forceinline__ ef_scores reduce_scores(ef_scores own, ef_details details,
                                                   Reduce reduce) {
    const auto sum = [&](ef_real value) {
        return reduce(value, ef_real(0), [](ef_real a, ef_real b) { return a + b; });
    };
    const ef_real maximum =
        reduce(own.maximum, ef_real(-INFINITY), [](ef_real a, ef_real b) { return fmax(a, b); });
    if (details.best)
        own.best = reduce(own.maximum == maximum ? own.best : INT64_MAX, INT64_MAX,
                          [](int64_t a, int64_t b) { return min(a, b); });
    raise_maximum(own, maximum);
    own.sum = sum(own.sum);
    if (details.moment) own.moment = sum(own.moment);
    if (details.score_sum) own.score_sum = sum(own.score_sum);
    return own;
}

#endif
