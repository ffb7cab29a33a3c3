/* What the host passes to the kernels of walk.cuh. */
#ifndef EF_CUDA_ROWS_ENGINE_WALK_PARAMETERS_H
#define EF_CUDA_ROWS_ENGINE_WALK_PARAMETERS_H

#include "cuda/common/parameters.h"
#include "cuda/elementwise/column_sums.h"

enum {
    EF_WALK_THREADS = 512,        /* the most in a block, and so on a row */
    EF_WALK_PIECE = 2 * EF_CHUNK, /* the columns that a thread holds */
    EF_WALK_SHARED_BYTES = 192,   /* for each thread of a persistent block */
    EF_WALK_SUMS = EF_MOST_COLUMN_SUMS,
};

typedef struct ef_row_walk {
    int64_t rows, columns;
    int64_t turns;      /* the pieces of a thread in each row */
    int64_t step;       /* from one of a row group's rows to the next */
    int64_t ahead;      /* from a row to the one that a short-lived block asks L2 for */
    int32_t group_bits; /* of the threads on a row */
    ef_factor inverse_columns, epsilon;
    ef_matrix partials[EF_WALK_SUMS]; /* optional, [blocks, columns], in the arithmetic's dtype */
} ef_row_walk;

#endif
