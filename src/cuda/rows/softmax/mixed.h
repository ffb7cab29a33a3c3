/* The plan for dense rows of mixed operands; see kernels/softmax_mixed.cuh. */
#ifndef EF_CUDA_ROWS_SOFTMAX_MIXED_H
#define EF_CUDA_ROWS_SOFTMAX_MIXED_H

#include "cuda/rows/softmax/plan.h"

/* Takes parameters that have their extents, options and operands, none of them f64, and fills in
 * the rest. Returns false, having done nothing, to decline. */
bool ef_plan_mixed_softmax(const ef_call *call, ef_softmax_parameters *parameters, bool backward,
                           ef_cuda_grid *grid);

#endif
