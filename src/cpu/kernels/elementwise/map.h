/* What elementwise operators have in common. */
#ifndef EF_CPU_KERNELS_ELEMENTWISE_MAP_H
#define EF_CPU_KERNELS_ELEMENTWISE_MAP_H

#include "cpu/kernels/block.h"

/* Transposes all the matrices if that gives most of them dense rows, and returns regions that fit
 * padded blocks of `floats`. */
ef_grid ef_tile_elementwise(ef_extents extents, ef_matrix *const *matrices, int count,
                            int64_t floats);

#endif
