/* Operands of bf16 for a processor that multiplies them in pairs, at twice the rate of f32. A pair
 * is two neighbours along K, and takes the place of one float. An odd K ends with a zero. */
#ifndef EF_CPU_KERNELS_GEMM_PAIRS_H
#define EF_CPU_KERNELS_GEMM_PAIRS_H

#include "cpu/kernels/block.h"

/* From a region of a matrix [K, columns], to a padded block with half as many rows. */
void ef_read_pairs_down(const ef_matrix *matrix, const ef_region *region, ef_floats block);

/* From a region of a matrix [rows, K] that is contiguous along K, to half as many columns. */
void ef_read_pairs_across(const ef_matrix *matrix, const ef_region *region, ef_floats block);

#endif
