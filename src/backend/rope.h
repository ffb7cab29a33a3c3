/* Rotary embeddings after an optional norm of each head, forward and backward. Shared with device
 * code.
 *
 * Tensors are [batch, heads, rows, columns], where the rows are tokens. Columns are contiguous,
 * whatever column_stride says. Any other strides, alignment and floating dtypes may come, but
 * either all are f64 or none is. Usually the tables have a head_stride of 0, and a token's heads
 * are neighbours. */
#ifndef EF_BACKEND_ROPE_H
#define EF_BACKEND_ROPE_H

#include "backend/norm.h"

/* See ef_rope_args. With no tables and no norm, it is a copy. */
typedef struct ef_rotation {
    ef_heads_shape shape;
    int64_t rotated;   /* the tables' columns: even, and 0 if they are absent */
    ef_heads cos, sin; /* each with its own dtype and strides */
    bool interleaved;
    bool normalizes;
    ef_norm_rule rule;
} ef_rotation;

typedef struct ef_rope_problem {
    ef_rotation rotation;
    ef_heads x, y; /* y may be the very same view as x, unless it `scatters` */

    /* Optional, i32 or i64, with a stride for the batch and the rows. A GPU reports EF_BAD_POSITION
     * for one outside [0, capacity); a synchronous backend never sees any. If it `scatters`, a
     * token goes to that row of y, and a bad one nowhere. Otherwise a bad token's rows are NaN. */
    ef_heads positions;
    int64_t capacity;
    bool scatters;
    ef_alarm alarm;
} ef_rope_problem;

/* For each pair (j, k),  e[j] = dy[j] cos[j] + dy[k] sin[k]  and  e[k] = dy[k] cos[k] - dy[j]
 * sin[j]. dx is e, or with a norm follows from it as in ef_norm_gradient. */
typedef struct ef_rope_gradient {
    ef_rotation rotation;
    ef_heads x;        /* present if it normalizes */
    ef_heads dy, dx;   /* dx is optional, is overwritten, and may be the very same view as dy */
    ef_norm_sums sums; /* only if it normalizes */
} ef_rope_gradient;

#endif
