/* The arithmetic of the losses, on strips.
 *
 * A strip is a sequence of vectors that is summed lane by lane. Either its lanes are neighbouring
 * classes of one token, and are merged at the end, or it lies `across` tokens, one in each lane. */
#ifndef EF_CPU_KERNELS_ROWS_LOSS_STRIPS_H
#define EF_CPU_KERNELS_ROWS_LOSS_STRIPS_H

#include "cpu/kernels/rows/exponentials.h"
#include "math/loss_formula.h"

enum { SHORT_ROW = 4 * EF_LANES }; /* up to so many classes, strips lie across tokens */

typedef struct strip {
    float *data;
    int64_t vectors, stride;
    int64_t column, columns;     /* the classes that it covers */
    const float *bias, *weights; /* optional, from `column` on */
    ef_stream ahead;             /* a row for each vector, to prefetch */
} strip;

/* As in ef_scores, but relative to the maximum clamped to finite numbers. */
typedef struct lane_scores {
    ef_vector maximum, sum, moment, score_sum;
    ef_bits best; /* the column of the vector's first lane */
} lane_scores;

EF_INLINE ef_vector load_vector(const strip *part, int64_t i) {
    return ef_load(part->data + i * part->stride, EF_F32);
}

EF_INLINE void store_vector(const strip *part, int64_t i, ef_vector value) {
    ef_store(part->data + i * part->stride, EF_F32, value);
}

/* What vector i of a strip finds in an array over its classes. */
EF_INLINE ef_vector per_class(bool across, const strip *part, const float *values, int64_t i) {
    if (across) return ef_splat(values[i]);
    return ef_load_up_to(values + i * EF_LANES, EF_F32, part->columns - i * EF_LANES);
}

EF_INLINE void form_scores(bool across, const ef_loss_rule *rule, const strip *part) {
    const float inner = (float)rule->inner_scale, outer = (float)rule->outer_scale;
    for (int64_t i = 0; part->bias && i < part->vectors; i++)
        store_vector(part, i, load_vector(part, i) + per_class(across, part, part->bias, i));
    for (int64_t i = 0; rule->capped && i < part->vectors; i++)
        store_vector(part, i, ef_tanh(load_vector(part, i) * inner));
    for (int64_t i = 0; outer != 1 && i < part->vectors; i++)
        store_vector(part, i, load_vector(part, i) * outer);
}

/* Makes the sums relative to a new maximum, which is no smaller. */
EF_INLINE void raise_maximum(lane_scores *lanes, ef_vector maximum) {
    const ef_vector drop =
        ef_greater(ef_splat(EF_NEGLIGIBLE), ef_shift_of(lanes->maximum) - ef_shift_of(maximum));
    const ef_vector factor = ef_exp_nonpositive(drop);
    lanes->moment = ef_fma(lanes->sum, drop, lanes->moment) * factor;
    lanes->sum *= factor;
    lanes->maximum = maximum;
}

static inline ef_scores scores_in_lane(const lane_scores *lanes, int lane) {
    const float maximum = lanes->maximum[lane];
    return (ef_scores){maximum, lanes->sum[lane] + (maximum == INFINITY ? maximum : 0),
                       lanes->moment[lane], lanes->score_sum[lane], lanes->best[lane]};
}

/* Leaves the scores of all the lanes in the first. */
static inline void merge_lanes(lane_scores *lanes, bool locates) {
    const float maximum = ef_lane_maximum(lanes->maximum);
    uint32_t best = UINT32_MAX;
    for (uint32_t lane = 0; locates && lane < EF_LANES; lane++)
        if (lanes->maximum[lane] == maximum && lanes->best[lane] + lane < best)
            best = lanes->best[lane] + lane;
    raise_maximum(lanes, ef_splat(maximum));
    lanes->sum = ef_splat(ef_lane_sum(lanes->sum));
    lanes->moment = ef_splat(ef_lane_sum(lanes->moment));
    lanes->score_sum = ef_splat(ef_lane_sum(lanes->score_sum));
    lanes->best[0] = best;
}

/* As in ef_coefficients. `counted` is 1 or 0. */
typedef struct lane_terms {
    ef_vector lse, remainder, probability, surprise, uniform, counted;
} lane_terms;

static inline void set_lane(lane_terms *lanes, int lane, ef_coefficients terms, bool counted) {
    lanes->lse[lane] = terms.lse;
    lanes->remainder[lane] = terms.remainder;
    lanes->probability[lane] = terms.probability;
    lanes->surprise[lane] = terms.surprise;
    lanes->uniform[lane] = terms.uniform;
    lanes->counted[lane] = counted;
}

EF_INLINE ef_vector cap_slopes(ef_vector scores, float inverse_cap) {
    return ef_greater(ef_zero(), ef_fma(-scores * inverse_cap, scores * inverse_cap, ef_splat(1)));
}

/* Turns scores into gradients, but for the target's term. */
EF_INLINE void differentiate_strip(bool across, const strip *scores, lane_terms terms,
                                   float inverse_cap) {
    const strip part = *scores;
    const ef_mask counted = ef_less(ef_zero(), terms.counted);
    for (int64_t i = 0; i < part.vectors; i++) {
        ef_prefetch_at(part.ahead, i, 0);
        const ef_vector score = load_vector(&part, i);
        const ef_vector below =
            ef_greater(ef_splat(EF_NEGLIGIBLE), (score - terms.lse) - terms.remainder);
        ef_vector uniform = terms.uniform;
        if (part.weights) uniform *= per_class(across, &part, part.weights, i);
        ef_vector gradient =
            ef_fma(ef_exp(below), ef_fma(-terms.surprise, below, terms.probability), -uniform);
        if (inverse_cap != 0) gradient *= cap_slopes(score, inverse_cap);
        store_vector(&part, i, across ? ef_choose(counted, gradient, ef_zero()) : gradient);
    }
}

#endif
