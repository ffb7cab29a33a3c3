/* Choosing a class for each row of logits, as ef_linear_sample defines it. Shared with device code.
 *
 * The classes of a row compete, in any order and on any threads. The best so far is the row's
 * leader, which is one word that only ever rises; see math/sampling.h. So the order changes
 * nothing, and no logit needs to be kept. */
#ifndef EF_BACKEND_SAMPLING_H
#define EF_BACKEND_SAMPLING_H

#include "backend/attention.h"

/* A score is outer_scale * z, or outer_scale * tanh(inner_scale * z) if inner_scale is not 0. */
typedef struct ef_sampling {
    float inner_scale, outer_scale;
    ef_integers state; /* without it there is no noise */
    int64_t first_row; /* among those of the call, on which the noise depends */
    uint64_t *leaders; /* from that row on; they start as 0 */
} ef_sampling;

/* Lets whole rows of logits compete. The batch is 1, and the logits are from ef_take_matrix. */
typedef struct ef_contest {
    ef_extents extents;
    ef_matrix logits;
    ef_sampling sampling;
} ef_contest;

/* Writes each leader's class, and the state for the next call. There may be no rows. */
typedef struct ef_winners {
    int64_t rows;
    ef_sampling sampling;
    ef_matrix classes;    /* [1, rows], i32 or i64 */
    ef_matrix next_state; /* optional [1, 2]; may be the very same view as the state */
} ef_winners;

#endif
