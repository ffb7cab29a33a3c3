/* How a softmax, or its gradient, is cut into tiles and shared out among threads. */
#ifndef EF_CUDA_SOFTMAX_PLAN_H
#define EF_CUDA_SOFTMAX_PLAN_H

#include "cuda/kernels/softmax_parameters.h"
#include "cuda/launch.h"

/* The most dynamic shared memory of a block: a little under what every GPU from sm_80 on allows. */
enum { EF_SOFTMAX_SHARED_BYTES = 98 << 10 };

typedef struct ef_softmax_plan {
    /* Given */
    ef_dtype element;  /* of the tile */
    int inputs;        /* tiles in shared memory */
    uint32_t copyable; /* a bit for each slot that may be copied, if its layout allows */

    /* Found */
    ef_cuda_grid grid;
    int64_t mailbox_bytes; /* for EF_MEET_IN_MEMORY; they do not depend on any address */
} ef_softmax_plan;

/* Takes parameters with their extents, operands and options, and fills in the rest but for the
 * counters and mailboxes. */
void ef_plan_softmax(const ef_call *call, ef_softmax_parameters *parameters, ef_softmax_plan *plan);

#endif
