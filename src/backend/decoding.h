/* The steps of a block for the few tokens of decoding, whose time is that of reading the weights
 * and of waiting for one launch after another. Shared with device code. */
#ifndef EF_BACKEND_DECODING_H
#define EF_BACKEND_DECODING_H

#include "backend/gemm.h"

/* Some columns of z = n weight^T + bias. */
typedef struct ef_few_rows_part {
    int64_t columns;
    ef_matrix weight, bias; /* [columns, k], and optional [1, columns] */
} ef_few_rows_part;

enum { EF_FEW_ROWS_PARTS = 1 + EF_MAX_GEMM_PIECES };

/* y = residual + scale * activation(z), where n is x or its norm, and z has the parts side by side.
 * If it is `gated`, there are two of one size, and the second multiplies the first's activation. */
typedef struct ef_few_rows {
    int64_t rows, k;
    ef_matrix x;
    bool normalizes;
    ef_norm_rule rule;
    ef_dtype dtype; /* to which n may be rounded */

    int32_t part_count;
    ef_few_rows_part parts[EF_FEW_ROWS_PARTS];
    bool gated;
    ef_activation activation; /* may be EF_IDENTITY */
    double scale;
    ef_matrix residual, y; /* the first is optional, and may be the very same view as y */

    /* The backend has taken an earlier one in this call, and nothing since writes these weights. So
     * it can know that they are final before the work in between has ended. */
    bool follows_another;
} ef_few_rows;

/* The three ef_rope_problems of new tokens: their queries are rotated in place, and their keys and
 * values go to the caches. */
typedef struct ef_cache_update {
    ef_rotation queries, keys; /* which differ only in their number of heads and their rule */
    ef_heads x;                /* the heads of the queries, then the keys' and then the values' */
    ef_heads key_cache, value_cache;
    ef_heads positions;
    int64_t capacity;
    ef_alarm alarm;
} ef_cache_update;

#endif
