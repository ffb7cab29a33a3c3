#ifndef EF_CUDA_ROWS_LOSS_LOSS_H
#define EF_CUDA_ROWS_LOSS_LOSS_H

#include "cuda/primitives.h"

/* The kernels of ef_cuda_cross_entropy for plain rows. Even the row engine's fastest take 1.05
 * to 1.7 times as long, since a token's formulas hold up a whole tile or warp. Returns false,
 * having done nothing, to decline. */
bool ef_cuda_plain_cross_entropy(ef_call *call, const ef_loss_rows *rows);

#endif
