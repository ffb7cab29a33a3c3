/* The elementwise ops of backend/epilogue.h, for GEMMs, maps and sums alike. */
#ifndef EF_CPU_KERNELS_EPILOGUE_H
#define EF_CPU_KERNELS_EPILOGUE_H

#include "cpu/kernels/block.h"

/* Applies the scale and the ops to a padded block, in place. It has at most EF_BUFFER_FLOATS
 * columns. Each op is one tight loop over the block, so interpreting them costs little. */
void ef_apply_ops(const ef_epilogue *epilogue, const ef_region *region, ef_floats values);

/* The same, and then the block goes to y. Its own contents are left undefined. */
void ef_finish_block(const ef_epilogue *epilogue, const ef_region *region, ef_floats values);

/* Stores a padded block, or adds it to the matrix's contents. */
static inline void ef_deposit_block(const ef_matrix *matrix, bool add, const ef_region *region,
                                    ef_floats values) {
    if (!add) {
        ef_write_block(matrix, region, values);
        return;
    }
    ef_epilogue addition = {.scale = 1, .y = *matrix};
    ef_add_op(&addition, EF_OP_ADD, *matrix);
    ef_finish_block(&addition, region, values);
}

#endif
