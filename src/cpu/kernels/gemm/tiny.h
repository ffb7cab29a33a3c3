/* Batches of GEMMs too small to fill a tile. Each lane of a vector takes a matrix of its own. */
#ifndef EF_CPU_KERNELS_GEMM_TINY_H
#define EF_CPU_KERNELS_GEMM_TINY_H

#include "cpu/kernels/block.h"

/* For an elementwise GEMM. */
bool ef_is_batch_of_tiny(const ef_gemm *problem);
void ef_multiply_tiny(ef_call *call, const ef_gemm *problem);

#endif
