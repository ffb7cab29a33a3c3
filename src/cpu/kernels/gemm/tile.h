/* The innermost loops of a GEMM: tiles of outer products that live in registers. */
#ifndef EF_CPU_KERNELS_GEMM_TILE_H
#define EF_CPU_KERNELS_GEMM_TILE_H

#include "cpu/kernels/lookahead.h"

enum { EF_TILE_COLUMNS = EF_TILE_VECTORS * EF_LANES };

/* sums [rows, columns] = a [rows, K] times b, added to the earlier sums if `continues`. Each
 * call starts its own sums from zero, so the error grows with the number and the K of the
 * blocks, not with their product. */
typedef struct ef_strip {
    int64_t rows, columns, k;
    ef_floats a, sums;         /* `sums` is padded */
    bool a_is_transposed;      /* then it is [K, rows] */
    ef_floats addend, results; /* optional and padded: a last term, and where to store instead */
    const char *b;
    ef_dtype b_dtype;
    int64_t b_stride; /* in bytes */
    bool continues;
    bool is_paired; /* each float of a and b is a pair of bf16, and `k` counts those */
    ef_lookahead *ahead;
} ef_strip;

/* b is panels [K, EF_TILE_COLUMNS] with rows b_stride apart, and starts panel_stride bytes
 * apart. A last, narrower panel must be f32 and padded. */
void ef_multiply_tiles(const ef_strip *strip, int64_t panel_stride);

#endif
