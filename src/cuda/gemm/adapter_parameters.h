/* What the host passes to the kernel of adapter.cu. */
#ifndef EF_CUDA_GEMM_ADAPTER_PARAMETERS_H
#define EF_CUDA_GEMM_ADAPTER_PARAMETERS_H

#include "core/matrix.h"

enum {
    EF_ADAPTER_RANK = 16, /* the most */
    EF_ADAPTER_THREADS = 128,
    EF_ADAPTER_TILE_M = 64,
    EF_ADAPTER_TILE_N = 128,
    EF_ADAPTER_STAGES = 4,
    EF_ADAPTER_STRIP = EF_ADAPTER_STAGES * EF_ADAPTER_TILE_N, /* the columns of a CTA */
    /* A strip of dz, two tiles of t, and the strip's rows of b. */
    EF_ADAPTER_SHARED_BYTES = 2 * (EF_ADAPTER_TILE_M * EF_ADAPTER_STRIP +
                                   (2 * EF_ADAPTER_TILE_M + EF_ADAPTER_STRIP) * EF_ADAPTER_RANK),
};

/* As ef_adapter_gradient. A CTA has a strip of columns and a band of rows. */
typedef struct ef_adapter_params {
    int32_t rows, outputs, rank;
    int32_t strips, band_rows;
    float b_scale;
    ef_matrix dz, t, b;
    ef_matrix dt, db; /* f32 partial sums: [strips, rows, rank] and [bands, outputs, rank] */
} ef_adapter_params;

#endif
