/* How a softmax, or its gradient, is cut into tiles and shared out among blocks. */
#ifndef EF_CUDA_ROWS_SOFTMAX_PLAN_H
#define EF_CUDA_ROWS_SOFTMAX_PLAN_H

#include "cuda/rows/softmax/layout.h"

/* The most dynamic shared memory of a block: a little under what every GPU from sm_80 on allows. */
enum { EF_SOFTMAX_SHARED_BYTES = 98 << 10 };

typedef struct ef_softmax_plan {
    ef_cuda_grid grid;
    int64_t mailbox_bytes; /* for EF_MEET_LATER */
} ef_softmax_plan;

/* Takes a planner with its first group of fields, whose parameters have their extents, operands and
 * options. Fills in the rest of those but for the counters and mailboxes, whose sizes do not depend
 * on any address. */
ef_softmax_plan ef_plan_softmax(const ef_call *call, ef_softmax_planner *it);

/* Sets the threads of a block, and how they share the merging of sums. */
void ef_set_softmax_threads(ef_softmax_parameters *parameters, int64_t threads);

#endif
