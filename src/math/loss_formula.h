/* The cross-entropy of one token, for every backend: from the sums over its row to its outputs, and
 * to the coefficients of its gradient. */
#ifndef EF_MATH_LOSS_FORMULA_H
#define EF_MATH_LOSS_FORMULA_H

#include "backend/loss.h"
#include "math/lse.h"
#include "math/real.h"

/* Every exponential is 0 below this. Raising an argument to it keeps 0 * inf out of a product. */
#define EF_NEGLIGIBLE ((ef_real)-1000)

/* ---- Tokens ---------------------------------------------------------------------------------- */

typedef struct ef_token {
    int64_t batch, row, label;
    bool exists;  /* it has outputs */
    bool counted; /* and is not ignored */
} ef_token;

/* Of a matrix that is f32 or has the dtype of ef_real. */
EF_SHARED_FUNCTION ef_real ef_real_at(const ef_matrix *matrix, int64_t index) {
    const void *data = matrix->data;
    if (sizeof(ef_real) > sizeof(float) && matrix->dtype == EF_F32)
        return ((const float *)data)[index];
    return ((const ef_real *)data)[index];
}

EF_SHARED_FUNCTION int64_t ef_whole_at(const ef_matrix *matrix, int64_t index) {
    const void *data = matrix->data;
    return matrix->dtype == EF_I32 ? ((const int32_t *)data)[index]
                                   : ((const int64_t *)data)[index];
}

EF_SHARED_FUNCTION int64_t ef_token_index(const ef_matrix *vector, const ef_token *token) {
    return token->batch * vector->batch_stride + token->row * vector->row_stride;
}

/* 0 if the vector is absent. */
EF_SHARED_FUNCTION ef_real ef_read_token(const ef_matrix *vector, const ef_token *token) {
    return vector->dtype ? ef_real_at(vector, ef_token_index(vector, token)) : 0;
}

/* To a vector as for ef_real_at; any other is left alone. */
EF_SHARED_FUNCTION void ef_write_token(const ef_matrix *vector, const ef_token *token,
                                       ef_real value) {
    void *data = vector->data;
    if (vector->dtype == EF_F32) ((float *)data)[ef_token_index(vector, token)] = (float)value;
    if (sizeof(ef_real) > sizeof(float) && vector->dtype == EF_F64)
        ((ef_real *)data)[ef_token_index(vector, token)] = value;
}

EF_SHARED_FUNCTION void ef_write_prediction(const ef_tokens *tokens, const ef_token *token,
                                            int64_t label) {
    const ef_matrix *vector = &tokens->vectors[EF_TOKEN_PREDICTION];
    void *data = vector->data;
    if (vector->dtype == EF_I32) ((int32_t *)data)[ef_token_index(vector, token)] = (int32_t)label;
    if (vector->dtype == EF_I64) ((int64_t *)data)[ef_token_index(vector, token)] = label;
}

/* A negative row is no token. */
EF_SHARED_FUNCTION ef_token ef_token_at(const ef_tokens *tokens, int64_t batch, int64_t row) {
    ef_token token = {batch, row, -1, row >= 0, false};
    if (!token.exists) return token;
    const ef_matrix *target = &tokens->vectors[EF_TOKEN_TARGET];
    token.label = ef_whole_at(target, ef_token_index(target, &token));
    token.counted = !tokens->rule.ignores || token.label != tokens->rule.ignore_index;
    return token;
}

EF_SHARED_FUNCTION ef_token ef_token_of_row(const ef_loss_rows *rows, int64_t batch, int64_t row) {
    return ef_token_at(&rows->tokens, batch, rows->order ? rows->order[row] : row);
}

EF_SHARED_FUNCTION bool ef_has_class(const ef_loss_rule *rule, const ef_token *token) {
    return token->counted && token->label >= 0 && token->label < rule->class_count;
}

/* The column of the token's label, or -1 if these rows lack it. */
EF_SHARED_FUNCTION int64_t ef_target_column(const ef_loss_rows *rows, const ef_token *token) {
    if (!ef_has_class(&rows->tokens.rule, token)) return -1;
    const int64_t column = token->label - rows->first_class;
    return column >= 0 && column < rows->extents.columns ? column : -1;
}

EF_SHARED_FUNCTION ef_real ef_class_weight(const ef_loss_rule *rule, int64_t label) {
    return rule->class_weights.dtype ? ef_real_at(&rule->class_weights, label) : 1;
}

/* NaN for a label that is out of range, which so shows in the loss and in the gradient. */
EF_SHARED_FUNCTION ef_real ef_label_weight(const ef_loss_rule *rule, const ef_token *token) {
    return ef_has_class(rule, token) ? ef_class_weight(rule, token->label) : (ef_real)NAN;
}

/* Only with smoothing. */
EF_SHARED_FUNCTION ef_real ef_weight_sum(const ef_loss_rule *rule) {
    return rule->weight_sum.dtype ? ef_real_at(&rule->weight_sum, 0) : (ef_real)rule->class_count;
}

/* A divisor of 0 gives 0. */
EF_SHARED_FUNCTION ef_real ef_divided(const ef_loss_rule *rule, ef_real value) {
    if (!rule->divisor.dtype) return value;
    const ef_real divisor = ef_is_integer(rule->divisor.dtype)
                                ? (ef_real)ef_whole_at(&rule->divisor, 0)
                                : ef_real_at(&rule->divisor, 0);
    return divisor == 0 ? value * 0 : value / divisor;
}

EF_SHARED_FUNCTION void ef_write_ignored(const ef_tokens *tokens, const ef_token *token) {
    for (int which = EF_TOKEN_LOSS; which <= EF_TOKEN_SCORE_SUM; which++)
        ef_write_token(&tokens->vectors[which], token, 0);
    ef_write_prediction(tokens, token, -1);
}

EF_SHARED_FUNCTION void ef_weigh_token(const ef_label_survey *survey, const ef_token *token) {
    const ef_loss_rule *rule = &survey->tokens.rule;
    ef_write_token(&survey->weights, token,
                   ef_has_class(rule, token) ? ef_class_weight(rule, token->label) : 0);
}

/* ---- Scores ---------------------------------------------------------------------------------- */

/* The sums over some of a row's scores s, with d = s - ef_shift_for(maximum). */
typedef struct ef_scores {
    ef_real maximum;   /* ignores NaN, which the sum shows */
    ef_real sum;       /* of exp(d) */
    ef_real moment;    /* the sum of exp(d) * d */
    ef_real score_sum; /* the sum of w * s */
    int64_t best;      /* the first column that has the maximum, or 0 if that is -inf */
} ef_scores;

/* An infinite maximum would cancel to NaN. With 0 in its place, the sum is 0 for a row of all -inf
 * and +inf for one that holds +inf. */
EF_SHARED_FUNCTION ef_real ef_shift_for(ef_real maximum) { return isinf(maximum) ? 0 : maximum; }

/* Rounded so as to take the cap to no less than 1. An infinite logit then has no slope at all. */
EF_SHARED_FUNCTION ef_real ef_inverse_cap(const ef_loss_rule *rule) {
    const ef_real inverse = (ef_real)rule->inverse_cap;
    return (ef_real)rule->outer_scale * inverse < 1 ? inverse * (1 + EF_REAL_EPSILON) : inverse;
}

EF_SHARED_FUNCTION ef_real ef_cap_slope(ef_real score, ef_real inverse_cap) {
    const ef_real slope = 1 - (score * inverse_cap) * (score * inverse_cap);
    return inverse_cap == 0 ? 1 : slope < 0 ? 0 : slope;
}

/* The lse as two terms, so that subtracting it from a score rounds no more than it must. */
typedef struct ef_normalizer {
    ef_real lse, remainder, entropy;
} ef_normalizer;

EF_SHARED_FUNCTION ef_normalizer ef_normalizer_of(const ef_scores *row) {
    const ef_real shift = ef_shift_for(row->maximum), log_sum = EF_REAL(log)(row->sum);
    ef_normalizer normalizer = {shift + log_sum, 0, 0};
    if (isfinite(normalizer.lse))
        normalizer.remainder = EF_LSE_REMAINDER(shift, log_sum, normalizer.lse);
    if (row->sum != 0) normalizer.entropy = log_sum - row->moment / row->sum;
    return normalizer;
}

/* Gives the token's normalizer if there is one already. If not, and the token is ignored, a caller
 * that `leads` writes its outputs. */
EF_SHARED_FUNCTION ef_normalizer ef_begin_token(const ef_loss_rows *rows, const ef_token *token,
                                                bool leads) {
    const ef_matrix *vectors = rows->tokens.vectors;
    ef_normalizer normalizer = {0, 0, 0};
    if (rows->lse_is_given && token->counted) {
        normalizer.lse = ef_read_token(&vectors[EF_TOKEN_LSE], token);
        normalizer.remainder = ef_read_token(&vectors[EF_TOKEN_LSE_REMAINDER], token);
        normalizer.entropy = ef_read_token(&vectors[EF_TOKEN_ENTROPY], token);
    } else if (!rows->lse_is_given && leads && token->exists && !token->counted) {
        ef_write_ignored(&rows->tokens, token);
    }
    return normalizer;
}

/* Terms whose option is off are left out, since they may be 0 * inf. */
EF_SHARED_FUNCTION ef_real ef_loss_of(const ef_loss_rule *rule, const ef_token *token,
                                      const ef_scores *row, ef_normalizer normalizer,
                                      ef_real target_score) {
    const ef_real lse = normalizer.lse == INFINITY ? (ef_real)NAN : normalizer.lse;
    const ef_real weight = ef_label_weight(rule, token), smoothing = (ef_real)rule->smoothing;
    ef_real loss = (1 - smoothing) * weight * ((lse - target_score) + normalizer.remainder);
    if (smoothing > 0)
        loss +=
            smoothing / (ef_real)rule->class_count * (ef_weight_sum(rule) * lse - row->score_sum);
    if (rule->z_loss != 0) loss += (ef_real)rule->z_loss * weight * lse * lse;
    return ef_divided(rule, loss);
}

/* The outputs of a token that counts. */
EF_SHARED_FUNCTION void ef_write_outputs(const ef_loss_rows *rows, const ef_token *token,
                                         const ef_scores *row, ef_normalizer normalizer,
                                         ef_real target_score) {
    const ef_tokens *tokens = &rows->tokens;
    const ef_matrix *vectors = tokens->vectors;
    if (vectors[EF_TOKEN_LOSS].dtype)
        ef_write_token(&vectors[EF_TOKEN_LOSS], token,
                       ef_loss_of(&tokens->rule, token, row, normalizer, target_score));
    ef_write_token(&vectors[EF_TOKEN_LSE], token, normalizer.lse);
    ef_write_token(&vectors[EF_TOKEN_LSE_REMAINDER], token, normalizer.remainder);
    ef_write_token(&vectors[EF_TOKEN_ENTROPY], token,
                   normalizer.lse == INFINITY ? (ef_real)NAN : normalizer.entropy);
    ef_write_token(&vectors[EF_TOKEN_TOP_SCORE], token, isnan(row->sum) ? row->sum : row->maximum);
    ef_write_token(&vectors[EF_TOKEN_TARGET_SCORE], token,
                   ef_has_class(&tokens->rule, token) ? target_score : (ef_real)NAN);
    ef_write_token(&vectors[EF_TOKEN_SCORE_SUM], token, row->score_sum);
    ef_write_prediction(tokens, token, rows->first_class + row->best);
}

/* ---- Gradients ------------------------------------------------------------------------------- */

/* With l = (s - lse) - remainder, the gradient of a logit is the softcap's slope times
 *     exp(l) * (probability - surprise * l) - uniform * w - (target if it is the label's). */
typedef struct ef_coefficients {
    ef_real lse, remainder;
    ef_real probability, surprise, uniform, target;
} ef_coefficients;

/* That formula but for the slope, given l and exp(l). */
EF_SHARED_FUNCTION ef_real ef_gradient_of(const ef_coefficients *terms, ef_real logarithm,
                                          ef_real probability, ef_real weight, bool is_target) {
    const ef_real factor =
        terms->probability - terms->surprise * EF_REAL(fmax)(logarithm, EF_NEGLIGIBLE);
    return (probability * factor - terms->uniform * weight) - (is_target ? terms->target : 0);
}

/* For a token that counts. */
EF_SHARED_FUNCTION ef_coefficients ef_coefficients_of(const ef_tokens *tokens,
                                                      const ef_token *token,
                                                      ef_normalizer normalizer) {
    const ef_loss_rule *rule = &tokens->rule;
    const ef_real chain = (ef_real)rule->inverse_temperature;
    ef_coefficients terms = {normalizer.lse, normalizer.remainder, 0, 0, 0, 0};
    terms.probability = ef_read_token(&tokens->vectors[EF_TOKEN_DLSE], token) * chain;
    if (ef_has_vector(tokens, EF_TOKEN_DENTROPY)) {
        terms.surprise = ef_read_token(&tokens->vectors[EF_TOKEN_DENTROPY], token) * chain;
        terms.probability -= terms.surprise * normalizer.entropy;
    }

    const bool has_dloss = ef_has_vector(tokens, EF_TOKEN_DLOSS);
    const bool from_loss = has_dloss || (!ef_has_vector(tokens, EF_TOKEN_DLSE) &&
                                         !ef_has_vector(tokens, EF_TOKEN_DENTROPY));
    if (from_loss) {
        const ef_real dloss =
            has_dloss ? ef_read_token(&tokens->vectors[EF_TOKEN_DLOSS], token) : 1;
        const ef_real upstream = ef_divided(rule, dloss) * chain;
        const ef_real weighted = upstream * ef_label_weight(rule, token);
        const ef_real smoothing = (ef_real)rule->smoothing;
        terms.target = (1 - smoothing) * weighted;
        terms.probability += terms.target;
        if (smoothing > 0) {
            terms.uniform = upstream * smoothing / (ef_real)rule->class_count;
            terms.probability += terms.uniform * ef_weight_sum(rule);
        }
        if (rule->z_loss != 0)
            terms.probability += 2 * (ef_real)rule->z_loss * weighted * terms.lse;
    }

    /* A row of all -inf has no loss, but its lse has a gradient of 0. */
    if (terms.lse == -INFINITY && !from_loss) terms.lse = 0;
    if (isinf(terms.lse)) terms.lse = (ef_real)NAN;
    return terms;
}

EF_SHARED_FUNCTION void ef_scale_coefficients(ef_coefficients *terms, ef_real factor) {
    terms->probability *= factor;
    terms->surprise *= factor;
    terms->uniform *= factor;
    terms->target *= factor;
}

/* What to divide a row of 16-bit gradients by: a power of two that puts a bound on its entries near
 * the top of f16's range, or for bf16 near 1. The coefficients are divided by it. */
EF_SHARED_FUNCTION ef_real ef_take_out_scale(const ef_loss_rows *rows, ef_coefficients *terms) {
    const ef_dtype dtype = rows->dlogits.dtype;
    if (!rows->scales.dtype || (dtype != EF_F16 && dtype != EF_BF16)) return 1;
    ef_real bound = EF_REAL(fabs)(terms->probability) + EF_REAL(fabs)(terms->surprise) +
                    EF_REAL(fabs)(terms->target);
    if (terms->uniform != 0)
        bound += EF_REAL(fabs)(terms->uniform * ef_weight_sum(&rows->tokens.rule));
    if (bound == 0) return 0;
    if (!isfinite(bound)) return 1;
    int exponent;
    (void)EF_REAL(frexp)(bound, &exponent);
    exponent = (exponent < -100 ? -100 : exponent) - (dtype == EF_F16 ? 15 : 2);
    const ef_real scale = EF_REAL(ldexp)((ef_real)1, exponent);
    ef_scale_coefficients(terms, 1 / scale);
    return scale;
}

/* The coefficients for one of the rows, all 0 if its token does not count. Records the row's scale
 * if the caller `leads`. */
EF_SHARED_FUNCTION ef_coefficients ef_start_gradient(const ef_loss_rows *rows, int64_t row,
                                                     const ef_token *token,
                                                     ef_normalizer normalizer, bool leads) {
    ef_coefficients terms = {0, 0, 0, 0, 0, 0};
    if (token->counted) terms = ef_coefficients_of(&rows->tokens, token, normalizer);
    const ef_real scale = ef_take_out_scale(rows, &terms);
    const ef_token place = {0, row, 0, true, true};
    if (leads) ef_write_token(&rows->scales, &place, scale);
    return terms;
}

/* ---- Moves ----------------------------------------------------------------------------------- */

/* The two scales of row i, which has a token. */
EF_SHARED_FUNCTION ef_real ef_row_scale(const ef_row_move *move, int64_t i) {
    return move->scales.dtype ? ef_real_at(&move->scales, i * move->scales.row_stride) : 1;
}

EF_SHARED_FUNCTION ef_real ef_token_scale(const ef_row_move *move, int64_t i) {
    const ef_matrix *scales = &move->token_scales;
    return scales->dtype ? ef_real_at(scales, move->order[i] * scales->row_stride) : 1;
}

/* The unit that takes `largest` to just under 2^top. It and its inverse are normal numbers. */
EF_SHARED_FUNCTION float ef_unit_for(float largest, int top) {
    int exponent;
    (void)frexpf(largest, &exponent);
    exponent -= top;
    return ldexpf(1, exponent < -126 ? -126 : exponent > 126 ? 126 : exponent);
}

#endif
