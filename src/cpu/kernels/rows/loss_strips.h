/* The arithmetic of the losses, on strips.
 *
 * A strip is a sequence of vectors that is summed lane by lane. Either its lanes are neighbouring
 * classes of one token, and are merged at the end, or it lies `across` tokens, one in each lane. */
#ifndef EF_CPU_KERNELS_ROWS_LOSS_STRIPS_H
#define EF_CPU_KERNELS_ROWS_LOSS_STRIPS_H

#include "cpu/kernels/rows/exponentials.h"
#include "math/loss_formula.h"

typedef struct strip {
    ef_real *data;
    int64_t vectors, stride;
    int64_t column, columns;       /* the classes that it covers */
    const ef_real *bias, *weights; /* optional, from `column` on */
    ef_stream ahead;               /* a row for each vector, to prefetch */
} strip;

/* As in ef_scores, but relative to the maximum clamped to finite numbers. */
typedef struct lane_scores {
    ef_vector maximum, sum, moment, score_sum;
    ef_bits best;
} lane_scores;

static inline const ef_real *floats_of(const ef_matrix *vector, int64_t first) {
    return ef_present(*vector) ? (const ef_real *)(void *)vector->data + first : NULL;
}

/* A strip over some classes. It lies across tokens if it has a `class_stride`, and otherwise along
 * a padded row. */
EF_INLINE strip strip_over(const ef_loss_rows *rows, int64_t column, int64_t columns,
                           ef_real *values, int64_t class_stride) {
    return (strip){.data = values,
                   .vectors = class_stride ? columns : ef_divide_up(columns, EF_LANES),
                   .stride = class_stride ? class_stride : EF_LANES,
                   .column = column,
                   .columns = columns,
                   .bias = floats_of(&rows->bias, column),
                   .weights =
                       floats_of(&rows->tokens.rule.class_weights, rows->first_class + column),
                   .ahead = ef_idle_stream(values)};
}

EF_INLINE ef_vector load_vector(const strip *part, int64_t i) {
    return ef_load(part->data + i * part->stride);
}

EF_INLINE void store_vector(const strip *part, int64_t i, ef_vector value) {
    ef_store(part->data + i * part->stride, value);
}

/* What vector i of a strip finds in an array over its classes. */
EF_INLINE ef_vector per_class(bool across, const strip *part, const ef_real *values, int64_t i) {
    if (across) return ef_splat(values[i]);
    return ef_load_up_to(values + i * EF_LANES, part->columns - i * EF_LANES);
}

EF_INLINE ef_vector without_padding(bool across, const strip *part, int64_t i, ef_vector values) {
    return across ? values : ef_keep_up_to(values, part->columns - i * EF_LANES, 0);
}

EF_INLINE void form_scores(bool across, const ef_loss_rule *rule, const strip *part) {
    const ef_real inner = (ef_real)rule->inner_scale, outer = (ef_real)rule->outer_scale;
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
    const ef_real maximum = lanes->maximum[lane];
    return (ef_scores){maximum, lanes->sum[lane] + (maximum == INFINITY ? maximum : 0),
                       lanes->moment[lane], lanes->score_sum[lane], lanes->best[lane]};
}

/* Sets the wanted details of a strip's rows, whose maxima are in `lanes`. `terms` holds their
 * exponentials in the strip's layout, if the moment is wanted. A strip along a row gets its details
 * in the first lane. */
EF_INLINE void find_details(bool across, ef_details wanted, const strip *scores,
                            const ef_real *terms, lane_scores *lanes) {
    const strip part = *scores;
    const ef_vector shift = ef_shift_of(lanes->maximum);
    ef_vector moment = ef_zero(), score_sum = ef_zero();
    for (int64_t i = 0; wanted.moment && i < part.vectors; i++) {
        const ef_vector below = ef_clamp(load_vector(&part, i) - shift, EF_NEGLIGIBLE, 0);
        moment += without_padding(across, &part, i, ef_load(terms + i * part.stride) * below);
    }
    for (int64_t i = 0; wanted.score_sum && i < part.vectors; i++) {
        const ef_vector weight =
            part.weights ? per_class(across, &part, part.weights, i) : ef_splat(1);
        score_sum += without_padding(across, &part, i, load_vector(&part, i) * weight);
    }
    lanes->moment = across ? moment : ef_splat(ef_lane_sum(moment));
    lanes->score_sum = across ? score_sum : ef_splat(ef_lane_sum(score_sum));
    lanes->best = (ef_bits)ef_zero() + (ef_word)part.column;
    if (!wanted.best) return;

    /* Backwards, so that each lane ends with its first maximum. Counts are exact in f32. */
    const ef_vector none = ef_splat((ef_real)(part.columns - 1));
    ef_vector first = none;
    for (int64_t i = part.vectors - 1; i >= 0; i--) {
        const ef_vector places = across ? ef_splat((ef_real)i)
                                        : __builtin_convertvector(ef_lane_indices(), ef_vector) +
                                              (ef_real)(i * EF_LANES);
        const ef_vector score =
            ef_greater(load_vector(&part, i), ef_splat(-INFINITY)); /* not NaN */
        first = ef_choose(ef_less(score, lanes->maximum), first, ef_lesser(places, none));
    }
    if (!across) first = ef_splat(-ef_lane_maximum(-first));
    lanes->best += __builtin_convertvector(ef_greater(first, ef_zero()), ef_bits);
}

/* As in ef_coefficients. `counted` is 1 or 0. */
typedef struct lane_terms {
    ef_vector lse, remainder, probability, surprise, uniform, counted;
} lane_terms;

EF_INLINE ef_vector cap_slopes(ef_vector scores, ef_real inverse_cap) {
    return ef_greater(ef_zero(), ef_fma(-scores * inverse_cap, scores * inverse_cap, ef_splat(1)));
}

/* Turns scores into gradients, but for the target's term. */
EF_INLINE void differentiate_strip(bool across, const strip *scores, lane_terms terms,
                                   ef_real inverse_cap) {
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
