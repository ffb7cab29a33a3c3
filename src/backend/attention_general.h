/* What attention's general path and ef_merge_attention ask of a backend, besides GEMMs. Plain
 * data, shared with device code. math/attention_rows.h and math/merge_rows.h do the work. */
#ifndef EF_BACKEND_ATTENTION_GENERAL_H
#define EF_BACKEND_ATTENTION_GENERAL_H

#include "backend/attention.h"
#include "core/matrix.h"

/* A box of the scores. It has these extents even where it overhangs a sequence or the problem, so
 * the host need not know any length. Its matrices come from ef_take_matrix, with one batch entry
 * per sequence and key head, whose rows are its keys or else [heads of the group, queries]. */
typedef struct ef_score_box {
    /* Sequences go by rank, and exist only up to end_rank. Without `ranking`, that is their number.
     */
    int64_t first_rank, sequences, end_rank;
    int32_t *ranking;
    int64_t first_key_head, key_heads;
    int64_t first_query, queries;
    int64_t key_offset, keys; /* from the first key that any of the box's queries sees */
} ef_score_box;

/* Its share of the queries plus its share of the keys, times Sq Sk. The sizes of a packed batch add
 * up to at most 2 Sq Sk, so the sequence of rank r has at most 2 / (r + 1) of either. */
EF_SHARED_FUNCTION int64_t ef_sequence_size(const ef_attention_problem *problem, int64_t index) {
    const ef_sequence sequence = ef_sequence_at(problem, index);
    return sequence.queries * problem->keys + sequence.keys * problem->queries;
}

typedef enum ef_attention_stage_kind {
    /* On whole tensors. */
    EF_ATTENTION_ASSIGN,    /* tensor = source, or `number` if that is absent; perhaps added */
    EF_ATTENTION_ROW_TERMS, /* row_terms = sum(dy y) - dlse; sink_terms = those of dsinks */
    EF_ATTENTION_RANK,      /* lists the sequences in the box's `ranking`, by ef_sequence_size */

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
} ef_attention_stage_kind;

typedef struct ef_attention_stage {
    ef_attention_stage_kind kind;
    int64_t rows;                   /* which are independent */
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

    /* In the GEMMs' dtype. Neither weights nor sums have dropout's scale yet. */
    ef_matrix weights, dproducts; /* dproducts: the gradient of scale * q k^T */
} ef_attention_stage;

/* An output that goes by queries, by keys, or by neither. */
typedef enum ef_rows_of { EF_OF_QUERIES, EF_OF_KEYS, EF_OF_ALL } ef_rows_of;

typedef struct ef_checked_output {
    ef_heads tensor; /* optional */
    ef_heads_shape shape;
    ef_rows_of rows_of;
} ef_checked_output;

enum { EF_CHECKED_OUTPUTS = 5 };

/* Looks for bad starts and lengths, reports them, and overwrites the rows concerned with NaN. Those
 * are a sequence's own if its length is bad, and all if a start is: sequences may then overlap. */
typedef struct ef_sequence_check {
    ef_attention_problem problem;
    ef_checked_output outputs[EF_CHECKED_OUTPUTS];
} ef_sequence_check;

#ifndef __CUDACC__
static inline ef_sequence_check ef_forward_check(const ef_attention_problem *problem) {
    return (ef_sequence_check){
        *problem,
        {{problem->y, ef_query_shape(problem, problem->value_head_dim), EF_OF_QUERIES},
         {problem->lse, ef_query_shape(problem, 1), EF_OF_QUERIES}}};
}
#endif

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
