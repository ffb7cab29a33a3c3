/* What a mixture of experts needs around its grouped GEMMs. Shared with device code.
 *
 * A pair is a token with one of its chosen experts. Each has a row in the sorted matrices, where an
 * expert's pairs are a group, in the order of their tokens. */
#ifndef EF_BACKEND_EXPERTS_H
#define EF_BACKEND_EXPERTS_H

#include "backend/bad_data.h"
#include "backend/groups.h"

/* In place of a pair's row, if its expert is another rank's or its index is negative. */
enum { EF_NO_ROW = -1, EF_BAD_ROW = -2 };

/* Sorts the pairs into groups, of which there may be none. */
typedef struct ef_routing {
    int64_t tokens, choices;
    int64_t rows;               /* enough for any indices */
    ef_matrix indices, weights; /* [tokens, choices] */

    /* The outputs. A row without a pair has the token -1 and the weight 0. */
    ef_groups groups;
    int32_t *pair_rows;    /* [tokens, choices] */
    int32_t *row_tokens;   /* [rows] */
    ef_matrix row_weights; /* optional, from ef_take_vector, in the arithmetic's dtype */
} ef_routing;

EF_SHARED_FUNCTION int64_t ef_expert_at(const ef_matrix *indices, int64_t token, int64_t choice) {
    const int64_t at = ef_offset_in(indices, 0, token, choice);
    const void *data = indices->data;
    return indices->dtype == EF_I32 ? ((const int32_t *)data)[at] : ((const int64_t *)data)[at];
}

/* The pair's expert, if it is one of so many, and otherwise what it has in place of a row. */
EF_SHARED_FUNCTION int32_t ef_group_of(const ef_matrix *indices, int64_t experts, int64_t token,
                                       int64_t choice) {
    const int64_t index = ef_expert_at(indices, token, choice);
    return index < 0 ? EF_BAD_ROW : index < experts ? (int32_t)index : EF_NO_ROW;
}

/* Each row of y, through its batch, is the weighted sum of the rows of its next `choices` pairs,
 * which may be 0. A bad row makes it NaN. */
typedef struct ef_combination {
    ef_extents extents;
    int64_t choices;
    const int32_t *pair_rows;
    ef_matrix sorted;  /* from ef_take_matrix */
    ef_matrix weights; /* optional [batch, rows, choices] */
    ef_matrix y;
    bool add; /* to its contents */
} ef_combination;

/* Copies each token's row to those of its pairs, and clears the groups' padding. Both matrices
 * share a dtype, and have aligned, contiguous rows of whole 16 bytes. */
typedef struct ef_spreading {
    ef_routing routing;
    int64_t columns;
    ef_matrix source, sorted;
} ef_spreading;

/* hidden = activation(scale * min(gate, limit)) / scale * (clamp(value, limit) + offset). */
typedef struct ef_gate_rule {
    ef_activation activation; /* may be EF_IDENTITY */
    double limit, scale, offset;
} ef_gate_rule;

/* The gate of sorted rows as a pass, forward or backward. Without a value, that factor is 1. */
typedef struct ef_expert_gate {
    int64_t rows, columns;
    const int32_t *live_rows; /* the rows from here on are left alone */
    ef_gate_rule rule;
    ef_matrix gate, value;
    ef_matrix row_weights; /* optional: they multiply hidden, dgate and dvalue */
    ef_matrix hidden;      /* optional output, which may be the very same view as dhidden */

    /* Optional, and then all are given, but for a dvalue without a value. `dots` gets each row's
     * sum of dhidden * hidden, before the weights. */
    ef_matrix dhidden, dgate, dvalue, dots;
} ef_expert_gate;

enum { EF_FEW_PAIRS = 256 };

/* A whole forward of at most so many pairs, without a sort. x, the experts' weights and hidden
 * share a 16-bit dtype, and have aligned, contiguous rows of whole 16 bytes. */
typedef struct ef_few_experts {
    int64_t tokens, choices, experts, features, width;
    ef_matrix x, indices, weights, y;
    ef_matrix gate_weight, value_weight, down_weight; /* the value's is optional */
    ef_matrix gate_bias, value_bias, down_bias;       /* all are */
    ef_gate_rule rule;
    ef_matrix hidden; /* workspace [pairs, width] */
} ef_few_experts;

#endif
