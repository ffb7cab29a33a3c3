/* How rows are cut into tiles and distributed over blocks. */
#ifndef EF_CUDA_ROWS_ENGINE_PLAN_H
#define EF_CUDA_ROWS_ENGINE_PLAN_H

#include "cuda/rows/engine/layout.h"

typedef struct ef_row_plan {
    ef_cuda_grid grid;
    int64_t global_sum_bytes; /* for a cross-CTA reduction in two launches */
} ef_row_plan;

/* Takes a planner with its first group of fields, whose parameters have their extents, operands and
 * flags. Fills in the rest of those but for the workspace, whose size depends on no address. */
ef_row_plan ef_plan_row_tiles(const ef_call *call, ef_row_planner *it);

/* Sets the threads of a block, and how many of them merge each row's partial sums. */
void ef_set_row_threads(ef_row_parameters *parameters, int64_t threads);

#endif
