/* The canonical problems of the cross-entropy losses. Plain data, shared with device code. */
#ifndef EF_BACKEND_LOSS_H
#define EF_BACKEND_LOSS_H

#include "backend/attention.h"
#include "backend/bad_data.h"

/* What holds for all tokens. A score is outer_scale * z or, if capped, outer_scale * tanh(
 * inner_scale * z). */
typedef struct ef_loss_rule {
    double inner_scale, outer_scale, inverse_temperature;
    double inverse_cap; /* takes a score back to its tanh; 0 without a softcap */
    double smoothing, z_loss;
    int64_t class_count, ignore_index;
    /* Optional, and in the arithmetic's dtype, except that the divisor may be an integer. */
    ef_matrix class_weights; /* dense, one for each of all the classes */
    ef_matrix weight_sum;    /* theirs, if there is smoothing */
    ef_matrix divisor;       /* of every token's loss */
    ef_alarm alarm;          /* for a label that is out of range */
    bool capped, ignores;
    bool marks_empty; /* a mean over no weight is NaN; only the sum of all losses shows it */
} ef_loss_rule;

enum {
    EF_TOKEN_TARGET,
    /* Outputs, or for a gradient from a given lse, inputs. */
    EF_TOKEN_LOSS,
    EF_TOKEN_LSE,
    EF_TOKEN_LSE_REMAINDER,
    EF_TOKEN_ENTROPY,
    EF_TOKEN_PREDICTION,
    EF_TOKEN_TOP_SCORE,
    EF_TOKEN_TARGET_SCORE,
    EF_TOKEN_SCORE_SUM,
    /* Upstream gradients. With none of them, that of the loss is 1. */
    EF_TOKEN_DLOSS,
    EF_TOKEN_DLSE,
    EF_TOKEN_DENTROPY,
    EF_TOKEN_VECTORS,
};

/* Vectors are [batch, rows], and optional but for the target. Labels and predictions are i32 or
 * i64, and the others have the arithmetic's dtype. */
typedef struct ef_tokens {
    ef_loss_rule rule;
    ef_matrix vectors[EF_TOKEN_VECTORS];
    ef_dtype arithmetic;
} ef_tokens;

/* Live counts are multiples of this, unless they are all the rows; see ef_gemm.live_rows. */
enum { EF_LIVE_ROWS = 256 };

/* A look at the labels alone. The CPU fails the call on one that is out of range. */
typedef struct ef_label_survey {
    ef_tokens tokens;
    int64_t batch, rows;
    ef_matrix weights; /* optional output [batch, rows]: w[label], and 0 for no class */
    /* Optional, for a batch of 1: the tokens that count, in order, and then -1 up to `rows`. Any
     * outputs of the others are written here, since no later kernel will see them. */
    int32_t *order;
    int32_t *live;          /* with `order`: at least their number, which on the CPU it is */
    ef_matrix total_weight; /* optional output with `order`, which has no `weights`: their sum */
} ef_label_survey;

/* The sum of the tokens' losses. All but the result have the arithmetic's dtype. */
typedef struct ef_loss_sum {
    int64_t count;
    ef_matrix terms;  /* dense, [1, count] */
    ef_matrix weight; /* optional: if it is 0, the result is NaN */
    ef_matrix loss;
} ef_loss_sum;

/* The loss of rows of logits, their gradient, or both. Columns may be 0.
 *
 * Each row is a token, or with `order` stands for the token listed there. A row that stands for
 * none, or for one that is ignored, has a gradient of 0 whatever it holds. */
typedef struct ef_loss_rows {
    ef_tokens tokens;
    ef_extents extents;
    int64_t first_class; /* that of column 0 */
    const int32_t *order;
    ef_matrix logits;
    ef_matrix bias;    /* optional: dense, one for each column, in the arithmetic's dtype */
    ef_matrix dlogits; /* optional; may be the very same view as logits */
    /* Optional output [rows]. The gradient is then these times dlogits, whose entries fit f16 if
     * that is their dtype. With a given lse, the scales do not depend on the logits. */
    ef_matrix scales;
    /* Optional output [rows] on a GPU; see ef_target_residuals. A GEMM that is not given the lse
     * writes them all, and any other kernel only those that the columns and the scales call for. */
    ef_matrix residuals;
    bool lse_is_given; /* and its remainder and the entropy; there is only the gradient to do */
    bool add;          /* to dlogits' contents */
} ef_loss_rows;

/* The arguments of EF_FUSE_LOSS: `rows` with logits = a weight^T, and a batch of 1. a is as from
 * ef_take_matrix. So is any dlogits, on a GPU in a's dtype; unless the lse is given it needs
 * `scales` and is as in loss_offset.h. A GPU then needs no dentropy, and ef_keeps_exponentials.
 *
 * The weight need not be TMA-aligned, so consecutive GEMMs cover it, each with an aligned chunk as
 * its b. All chunks but the last have a multiple of EF_LOSS_TILES classes. */
typedef struct ef_fused_loss {
    ef_loss_rows rows;
    ef_matrix weight;
    int64_t first_column; /* of this GEMM's chunk */
    void *scratch;        /* the same for all chunks; see ef_backend.loss_scratch */
} ef_fused_loss;

/* Whole tiles of every width. */
enum { EF_LOSS_TILES = 768 };

/* In dx, the target's entry of a row of D cancels the others on whatever the weight's rows have in
 * common, which magnifies its rounding to 16 bits. So what that took from it is kept, and added:
 *     dx = scale * (D weight + residual * weight[target]).
 * A forward's scale already makes up for that rounding, which suits dweight. It is then first
 * divided by 1 + residual / D[target]. */
typedef struct ef_target_residuals {
    ef_matrix residuals; /* f32, for each row; the rest is not looked at if this is absent */
    ef_matrix labels, weight;
    int64_t first_class, classes;
    ef_matrix d; /* present if the scales are a forward's */
} ef_target_residuals;

/* The caller's own indices, as the order of a gather. A GPU reports one that is not below `limit`,
 * or is negative, and gives NaN for it. */
typedef struct ef_lookup {
    ef_integers indices;
    int64_t limit;
    ef_alarm alarm;
} ef_lookup;

/* Moves rows between tokens and their places in `order`, and scales them on the way:
 *     a gather sets     destination[i] = source[order[i]] * factor, or 0 if order[i] is -1;
 *     a scatter sets    destination[order[i]] = source[i] * factor, or adds that.
 * The factor is scales[i] * token_scales[order[i]] / unit. Either scale may be tiny, so they are
 * applied one after the other. */
typedef struct ef_row_move {
    int64_t rows, columns;
    const int32_t *order;
    ef_lookup lookup; /* in place of `order`, for a gather with no scales */
    ef_matrix source; /* ones if absent */
    ef_matrix destination;
    ef_matrix scales, token_scales; /* optional, in the arithmetic's dtype */
    /* Optional output of a gather in f32 arithmetic: a power of two. For f16 it brings the largest
     * element of the destination near 2^15, and otherwise the largest token scale near 1. */
    float *unit;
    ef_target_residuals target; /* optional, for a scatter of D weight on a GPU */
    /* Optional, on CUDA: *live is set to the part of *all_live that is left from first_row on. */
    int32_t *live;
    const int32_t *all_live;
    int64_t first_row;
    bool scatters, add;
    bool only_clears; /* on CUDA: a gather leaves the rows that have a token as they are */
} ef_row_move;

EF_SHARED_FUNCTION int64_t ef_moved_token(const ef_row_move *move, int64_t i) {
    return move->lookup.indices.dtype ? ef_integer_at(move->lookup.indices, i) : move->order[i];
}

EF_SHARED_FUNCTION bool ef_has_vector(const ef_tokens *tokens, int which) {
    return tokens->vectors[which].dtype != 0;
}

/* Which of the sums beyond the lse's a row needs, when it has no given lse. */
typedef struct ef_details {
    bool moment, score_sum, best;
} ef_details;

EF_SHARED_FUNCTION ef_details ef_details_of(const ef_tokens *tokens) {
    const ef_details details = {
        ef_has_vector(tokens, EF_TOKEN_ENTROPY) || ef_has_vector(tokens, EF_TOKEN_DENTROPY),
        ef_has_vector(tokens, EF_TOKEN_SCORE_SUM) ||
            (ef_has_vector(tokens, EF_TOKEN_LOSS) && tokens->rule.smoothing > 0),
        ef_has_vector(tokens, EF_TOKEN_PREDICTION)};
    return details;
}

/* Whether all but the target's entry are a multiple of their probability, less a constant. */
EF_SHARED_FUNCTION bool ef_has_plain_gradient(const ef_tokens *tokens) {
    const ef_loss_rule *rule = &tokens->rule;
    return !rule->capped && !(rule->class_weights.dtype && rule->smoothing > 0) &&
           !ef_has_vector(tokens, EF_TOKEN_DENTROPY);
}

/* Whether exponentials of the scores, in this dtype, determine the loss's gradient. Smoothing under
 * a softcap needs each score back for its slope. So none may underflow, and their rounding must be
 * small beside the cap. */
static inline bool ef_keeps_exponentials(const ef_loss_rule *rule, ef_dtype dtype) {
    return !rule->capped || rule->smoothing == 0 || dtype == EF_F32 || dtype == EF_F64 ||
           (dtype == EF_BF16 && rule->outer_scale >= 8 && rule->outer_scale <= 42);
}

#endif
