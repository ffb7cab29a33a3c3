/* What the host passes to the kernels of the losses that run on every GPU. */
#ifndef EF_CUDA_ROWS_LOSS_PARAMETERS_H
#define EF_CUDA_ROWS_LOSS_PARAMETERS_H

#include "backend/loss.h"

enum {
    EF_LOSS_THREADS = 256,       /* in a block that weighs labels or moves rows */
    EF_LOSS_LONE_THREADS = 1024, /* in the one block that orders, sums or finds a unit */
};

/* The room that the row engine leaves for the Sum and the Terms of a cross-entropy. */
enum { EF_LOSS_SUM_REALS = 8, EF_LOSS_TERMS_REALS = 20 };

/* For ef_row_move.unit. */
typedef struct ef_unit_search {
    ef_row_move move;
    float *peaks; /* of each row, for f16 */
} ef_unit_search;

#endif
