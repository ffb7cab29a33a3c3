/* What the host passes to the kernels of the losses that run on every GPU. */
#ifndef EF_CUDA_ROWS_LOSS_PARAMETERS_H
#define EF_CUDA_ROWS_LOSS_PARAMETERS_H

#include "backend/loss.h"

enum {
    EF_LOSS_BLOCK_BITS = 9,      /* of the most threads in a block of the row kernel */
    EF_LOSS_TURN_CHUNKS = 4,     /* that each of them loads at once */
    EF_LOSS_THREADS = 256,       /* in a block that weighs labels or moves rows */
    EF_LOSS_LONE_THREADS = 1024, /* in the one block that orders, sums or finds a unit */
};

/* A row goes to the threads whose indices differ only in `bits` bits, from `first_bit` on. Those
 * are the lowest bits of the index or the highest, whichever lets a warp read whole lines. */
typedef struct ef_row_group {
    int32_t first_bit, bits;
} ef_row_group;

typedef struct ef_loss_parameters {
    ef_loss_rows rows;
    ef_row_group group;
} ef_loss_parameters;

/* For ef_row_move.unit. */
typedef struct ef_unit_search {
    ef_row_move move;
    float *peaks; /* of each row, for f16 */
} ef_unit_search;

#endif
