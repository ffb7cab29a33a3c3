#ifndef EF_CUDA_ROWS_LOSS_LOSS_H
#define EF_CUDA_ROWS_LOSS_LOSS_H

#include "cuda/primitives.h"

/* The faster kernels of ef_cuda_cross_entropy. Returns false, having done nothing, to decline. */
bool ef_cuda_plain_cross_entropy(ef_call *call, const ef_loss_rows *rows);

#endif
