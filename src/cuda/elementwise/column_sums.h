/* The sums that end a gradient of a vector: a few rows of f32 partial sums, one from each block or
 * tile of the kernel before. Their time is all latency, much of it that of fetching instructions,
 * so they have a small kernel of their own, and several share a launch. */
#ifndef EF_CUDA_ELEMENTWISE_COLUMN_SUMS_H
#define EF_CUDA_ELEMENTWISE_COLUMN_SUMS_H

#include "backend/elementwise.h"

enum {
    EF_MOST_COLUMN_SUMS = 3,
    EF_COLUMN_SUM_WIDTH = 32, /* the columns of a block */
    EF_COLUMN_SUM_THREADS = 512,
};

/* y = scale * sum(partials) + addend, which is optional. */
typedef struct ef_column_sum {
    const float *partials;
    ef_matrix y, addend;
    float scale;
} ef_column_sum;

typedef struct ef_column_sums {
    int32_t rows, columns, row_stride, blocks; /* of each */
    ef_column_sum at[EF_MOST_COLUMN_SUMS];
} ef_column_sums;

/* Takes sums whose sources have the same extents and strides. Returns false, having done nothing,
 * unless all are of this kind. */
struct ef_call;
bool ef_try_column_sums(struct ef_call *call, const ef_sum *sums, int count);

#endif
