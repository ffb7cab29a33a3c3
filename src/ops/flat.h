/* A tensor of any strides as one matrix: a row for each index of its leading axes, in row-major
 * order, with contiguous columns. Most tensors are that already, and the others pass through the
 * workspace. All have been checked, and have a rank of 1 or more. */
#ifndef EF_OPS_FLAT_H
#define EF_OPS_FLAT_H

#include "ops/gradients.h"

ef_extents ef_flat_extents(const ef_tensor *tensor);

/* Whether the tensor is such a matrix as it lies. */
bool ef_lies_flat(const ef_tensor *tensor, ef_matrix *matrix);

/* Absent if the tensor is null, as is the next. */
ef_matrix ef_flat_input(ef_call *call, const ef_tensor *tensor);

/* Where to write an output or a gradient. Afterwards, ef_finish_flat brings it to the tensor. */
ef_target ef_flat_output(ef_call *call, ef_gradient output);
void ef_finish_flat(ef_call *call, ef_gradient output, ef_target flat);

/* A matrix in the workspace as a tensor of this shape, which has as many rows and columns. */
ef_tensor ef_unflatten(ef_matrix matrix, int64_t rank, const int64_t *shape);

/* target = source, or their sum, for two tensors of one shape. */
void ef_copy_tensor(ef_call *call, const ef_tensor *source, const ef_tensor *target, bool add);

#endif
