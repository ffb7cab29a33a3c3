/* The main loop of every product: a * b^T, handed to a sink a few rows at a time.
 *
 * A worker takes a region of the result and goes through the depth in blocks. It holds one block of
 * b in its second-level cache and runs each strip of a's rows past it. The sums stay f32 in the
 * worker's scratch until the last block, so the sink sees each of them once, complete and in cache.
 * Workers share nothing, and the order of a sum depends on the depth block alone. */
#ifndef EF_CPU_KERNELS_MAIN_LOOP_H
#define EF_CPU_KERNELS_MAIN_LOOP_H

#include "cpu/kernels/block.h"

#define ef_plan_loop EF_ISA(ef_plan_loop)
#define ef_run_loop EF_ISA(ef_run_loop)

/* How b reaches the registers. With few rows, packing would cost more than the product. */
typedef enum ef_method {
    EF_PACKED,   /* copied to f32 panels */
    EF_STREAMED, /* in place, if it is dense along the result's columns */
    EF_DOTTED,   /* in place, if it is dense along the depth */
} ef_method;

/* Takes a padded block of sums, which it may overwrite. */
typedef void ef_sink(const void *context, const ef_region *region, ef_block sums);

typedef struct ef_loop {
    ef_extents extents;
    int64_t depth;
    ef_matrix a, b;
    ef_sink *sink;
    const void *context;
    bool fixed_columns; /* the sink's results depend on where the columns are cut */

    /* Set by ef_plan_loop, from the shape, the layout and call->block_bytes. */
    ef_method method;
    int64_t row_block, column_block, depth_block;
} ef_loop;

void ef_plan_loop(const ef_call *call, ef_loop *loop);

/* The batch and the rows may have been reduced since planning. */
void ef_run_loop(ef_call *call, const ef_loop *loop);

#endif
