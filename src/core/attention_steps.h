/* What attention's general path and ef_merge_attention ask of a backend, besides products. Plain
 * data, shared with device code. core/attention_rows.h and core/merge_rows.h do the work. */
#ifndef EF_CORE_ATTENTION_STEPS_H
#define EF_CORE_ATTENTION_STEPS_H

#include "core/attention.h"
#include "core/problem.h"

/* A box of the scores. It has these extents even where it overhangs a sequence or the problem, so
 * the host need not know any length. Its matrices come from ef_take_matrix, with one batch entry
 * per sequence and key head, whose rows are its keys or else [heads of the group, queries]. */
typedef struct ef_score_box {
    int64_t first_sequence, sequences;
    int64_t first_key_head, key_heads;
    int64_t first_query, queries;
    int64_t key_offset, keys; /* from the first key that any of the box's queries sees */
} ef_score_box;

typedef enum ef_attention_step_kind {
    /* On whole tensors. */
    EF_ATTENTION_ASSIGN,    /* tensor = source, or `number` if that is absent; perhaps added */
    EF_ATTENTION_ROW_TERMS, /* row_terms = sum(dy y) - dlse; sink_terms = those of dsinks */

    /* Between a tensor and the box's `matrix`, whose rows have `columns` elements. */
    EF_ATTENTION_GATHER_QUERIES, /* with zeros for whatever is in no sequence */
    EF_ATTENTION_GATHER_KEYS,
    EF_ATTENTION_SCATTER_QUERIES, /* tensor += number * matrix */
    EF_ATTENTION_SCATTER_KEYS,
    /* Likewise for dbias. `matrix` is already summed over queries or keys if dbias lacks them. */
    EF_ATTENTION_SCATTER_BIAS,

    /* On the box's scores, which start as q k^T. */
    EF_ATTENTION_SOFTMAX,  /* gives weights, updates statistics, and rescales sums to match */
    EF_ATTENTION_FINISH,   /* gives y and the lse from sums and statistics */
    EF_ATTENTION_GRADIENT, /* gives weights and dproducts, and leaves dbias's terms in scores */
} ef_attention_step_kind;

typedef struct ef_attention_step {
    ef_attention_step_kind kind;
    int64_t rows;                   /* independent pieces of work */
    ef_attention_gradient gradient; /* in a forward, only its `forward` is set */
    ef_score_box box;

    ef_heads tensor, source;
    ef_matrix matrix;
    int64_t heads, height, columns; /* of a whole tensor; `columns` also of `matrix` */
    double number;
    bool add;

    /* In the arithmetic's dtype. */
    ef_heads row_terms, sink_terms; /* [B, H, Sq] */
    ef_matrix scores, dweights;     /* dweights = dy v^T */
    ef_matrix sums;                 /* of weights times values */
    ef_matrix statistics;           /* each row's maximum and its sum of exponentials */

    /* In the products' dtype. Neither weights nor sums have dropout's scale yet. */
    ef_matrix weights, dproducts; /* dproducts: the gradient of scale * q k^T */
} ef_attention_step;

/* P views that lie `stride` elements apart. */
typedef struct ef_parts {
    ef_heads first;
    int64_t stride;
} ef_parts;

/* See ef_merge_attention_args. There may be no parts and no columns. It is a backward if y is
 * absent. Statistics are in the arithmetic's dtype. */
typedef struct ef_merge_problem {
    int64_t rows; /* in all: batch * heads * height */
    int64_t parts, heads, height, columns;
    ef_parts part_y, part_lse, part_lse_remainder;
    ef_heads y, lse, lse_remainder;
    ef_heads dy, dlse;
    ef_parts dpart_y, dpart_lse;
    bool add_dpart_y, add_dpart_lse;
} ef_merge_problem;

#endif
