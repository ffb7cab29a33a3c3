/* The plan for contiguous rows of mixed operands; see mixed.cuh. */
#ifndef EF_CUDA_ROWS_ENGINE_MIXED_H
#define EF_CUDA_ROWS_ENGINE_MIXED_H

#include "cuda/rows/engine/plan.h"

/* Takes parameters that have their extents, options and operands, none of them f64, and fills in
 * the rest. Returns false, having done nothing, to decline. */
bool ef_plan_mixed_rows(const ef_call *call, ef_row_parameters *parameters, int inputs,
                        ef_cuda_grid *grid);

#endif
