#include "cpu/kernels/rows/loss_tiles.h"

#include "cpu/kernels/epilogue.h"

/* The tile's part of an optional dense vector, whose element `first` is for column 0. */
static const ef_real *per_class(const ef_matrix *vector, const ef_row_tile *tile, int64_t first) {
    if (!ef_present(*vector)) return NULL;
    return (const ef_real *)(void *)vector->data + first + ef_upright_region(tile).column;
}

typedef struct forming {
    ef_floats logits;
    const ef_real *bias;
    bool capped;
    ef_real inner_scale, outer_scale;
} forming;

EF_INLINE ef_vector score_at(const void *operands, ef_spot at) {
    const forming *in = operands;
    ef_vector logit = ef_vector_at(in->logits, at);
    if (in->bias) logit += ef_column_numbers(in->bias, at);
    return (in->capped ? ef_tanh(logit * in->inner_scale) : logit) * in->outer_scale;
}

ef_floats ef_form_scores(const ef_loss_rows *rows, const ef_row_tile *tile, ef_floats logits,
                         ef_floats spare) {
    const ef_loss_rule *rule = &rows->tokens.rule;
    const forming in = {logits, per_class(&rows->bias, tile, 0), rule->capped,
                        (ef_real)rule->inner_scale, (ef_real)rule->outer_scale};
    if (!in.bias && !in.capped && in.outer_scale == 1) return logits;
    ef_store_tile(tile, score_at, &in, ef_block_target(spare));
    return spare;
}

typedef struct detailing {
    ef_floats scores, exponentials;
    const ef_per_row *maxima;
    const ef_real *weights;
    ef_real last_column;
} detailing;

EF_INLINE ef_vector moment_at(const void *operands, ef_spot at) {
    const detailing *in = operands;
    const ef_vector shift = ef_shift_of(ef_row_numbers(in->maxima, at));
    return ef_vector_at(in->exponentials, at) *
           ef_clamp(ef_vector_at(in->scores, at) - shift, EF_NEGLIGIBLE, 0);
}

EF_INLINE ef_vector weighted_score_at(const void *operands, ef_spot at) {
    const detailing *in = operands;
    const ef_vector score = ef_vector_at(in->scores, at);
    return in->weights ? score * ef_column_numbers(in->weights, at) : score;
}

/* How far a maximum is from the last column, so that the first is the largest. Others get 0. */
EF_INLINE ef_vector lead_at(const void *operands, ef_spot at) {
    const detailing *in = operands;
    const ef_vector columns =
        at.across ? ef_splat((ef_real)at.i) : ef_lane_numbers() + (ef_real)at.j;
    const ef_vector score = ef_greater(ef_vector_at(in->scores, at), ef_splat(-INFINITY));
    return ef_choose(ef_less(score, ef_row_numbers(in->maxima, at)), ef_zero(),
                     in->last_column - columns);
}

void ef_find_details(const ef_loss_rows *rows, const ef_row_tile *tile, const ef_exponentials *work,
                     const ef_findings *found, ef_row_details *details) {
    const ef_details wanted = ef_details_of(&rows->tokens);
    const ef_region region = ef_upright_region(tile);
    const detailing in = {work->logits, work->terms, &found->maxima,
                          per_class(&rows->tokens.rule.class_weights, tile, rows->first_class),
                          (ef_real)(region.columns - 1)};
    for (int64_t i = 0; i < region.rows; i += EF_LANES) {
        ef_store(details->moments.of + i, ef_zero());
        ef_store(details->score_sums.of + i, ef_zero());
        ef_store(details->best.of + i, ef_zero());
    }
    if (wanted.moment)
        ef_reduce_tile(tile, (ef_reducer){.term = moment_at, &in}, &details->moments);
    if (wanted.score_sum)
        ef_reduce_tile(tile, (ef_reducer){.term = weighted_score_at, &in}, &details->score_sums);
    if (!wanted.best || region.columns == 0) return;
    ef_reduce_tile(tile, (ef_reducer){lead_at, &in, .maximum = true}, &details->best);
    for (int64_t i = 0; i < region.rows; i++)
        details->best.of[i] = in.last_column - details->best.of[i];
}

typedef struct differentiating {
    ef_floats scores;
    const ef_row_terms *terms;
    const ef_real *weights;
    ef_real inverse_cap;
    ef_stream fetched[2];
} differentiating;

/* All but the target's term. */
EF_INLINE ef_vector gradient_at(const void *operands, ef_spot at) {
    const differentiating *in = operands;
    const ef_row_terms *terms = in->terms;
    ef_fetch(in->fetched[0], at);
    ef_fetch(in->fetched[1], at);
    const ef_vector score = ef_vector_at(in->scores, at);
    const ef_vector below =
        ef_greater(ef_splat(EF_NEGLIGIBLE), (score - ef_row_numbers(&terms->lse, at)) -
                                                ef_row_numbers(&terms->remainder, at));
    const ef_vector factor = ef_fma(-ef_row_numbers(&terms->surprise, at), below,
                                    ef_row_numbers(&terms->probability, at));
    ef_vector uniform = ef_row_numbers(&terms->uniform, at);
    if (in->weights) uniform *= ef_column_numbers(in->weights, at);
    ef_vector gradient = ef_fma(ef_exp(below), factor, -uniform);
    if (in->inverse_cap != 0) gradient *= ef_cap_slopes(score, in->inverse_cap);
    return ef_choose(ef_less(ef_zero(), ef_row_numbers(&terms->counted, at)), gradient, ef_zero());
}

void ef_differentiate_scores(const ef_loss_rows *rows, const ef_row_tile *tile,
                             const ef_row_terms *restrict terms, ef_floats scores, ef_floats spare,
                             ef_stream fetched) {
    const ef_loss_rule *rule = &rows->tokens.rule;
    const differentiating in = {scores,
                                terms,
                                per_class(&rule->class_weights, tile, rows->first_class),
                                ef_inverse_cap(rule),
                                {fetched, ef_stream_of(&rows->dlogits, &tile->region)}};
    ef_store_tile(tile, gradient_at, &in, ef_block_target(spare));
    for (int64_t i = 0; i < ef_rows_in(tile); i++) {
        const ef_real *score = ef_score_in(tile, scores, i, terms->target_columns[i]);
        if (score)
            *ef_score_in(tile, spare, i, terms->target_columns[i]) -=
                terms->target.of[i] * ef_cap_slope(*score, in.inverse_cap);
    }
    ef_deposit_block(&rows->dlogits, rows->add, &tile->region, spare);
}
