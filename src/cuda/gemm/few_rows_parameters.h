/* What the host passes to the kernels for GEMMs of few rows. */
#ifndef EF_CUDA_GEMM_FEW_ROWS_PARAMETERS_H
#define EF_CUDA_GEMM_FEW_ROWS_PARAMETERS_H

#include "backend/decoding.h"

enum {
    EF_FEW_ROWS_WARPS = 8,
    EF_FEW_ROWS_THREADS = 32 * EF_FEW_ROWS_WARPS,
    EF_FEW_ROWS_STEP_K = 32, /* of which K and each part's N are multiples */
};

/* X(the most rows of x, a tile's rows of weights, a warp's steps in a round, CTAs to an SM). Each
 * height has a narrow tile and then a wide one. */
#define EF_FEW_ROWS_TILES(X) X(8, 16, 6, 2) X(8, 32, 2, 2) X(16, 16, 4, 2) X(16, 32, 2, 2)
#define EF_SM80_FEW_ROWS_TILES(X) X(32, 16, 4, 1) X(32, 32, 4, 1)

/* Contiguous rows of the kernel's dtype. */
typedef struct ef_rows {
    char *data;     /* null if they are absent */
    int32_t stride; /* in bytes */
} ef_rows;

/* An ef_few_rows in few bytes, since a short kernel waits for each line of its parameters. The rows
 * of x, of the weights and of the gain are aligned. */
typedef struct ef_few_rows_parameters {
    int32_t rows, k, tiles;
    ef_rows x, residual, y;
    ef_rows weights[EF_FEW_ROWS_PARTS];
    const char *biases[EF_FEW_ROWS_PARTS], *gain;
    int32_t first_tiles[EF_FEW_ROWS_PARTS]; /* INT32_MAX for a value's part, or an absent one */
    ef_activation activation;
    float scale, epsilon, inverse_k;
    bool gated, has_bias, unit_offset;
    bool starts_early; /* it may read the weights before the previous kernel has ended */
} ef_few_rows_parameters;

#endif
