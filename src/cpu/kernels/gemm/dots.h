/* The innermost loops of a GEMM with one short side, whose long operand is contiguous along
 * K. That operand is streamed: read once, in place, in any dtype. The short one is held in
 * cache. Each sum runs along K in several lanes, which are added at the end. */
#ifndef EF_CPU_KERNELS_GEMM_DOTS_H
#define EF_CPU_KERNELS_GEMM_DOTS_H

#include "cpu/kernels/block.h"

/* The most held rows for ef_multiply_dots: all their sums with a few streamed rows fit a tile. */
enum { EF_DOT_ROWS = EF_DOT_VECTORS < 24 ? 4 : 6 };

typedef struct ef_dots {
    ef_lines streamed;
    ef_dtype dtype; /* of `streamed` */
    int64_t streamed_rows, held_rows, k;
    ef_floats sums; /* padded; added to if `continues` */
    bool continues;
} ef_dots;

/* sums [held_rows, streamed_rows], each from a whole vector of lanes. */
void ef_multiply_dots(const ef_dots *dots, ef_floats held);

/* Copies a block [held_rows, K] to panels [K / EF_QUAD, rows, EF_QUAD] of up to EF_LANES
 * rows. They need room for the rows padded, times K in whole quads. */
void ef_pack_quads(const ef_matrix *held, const ef_region *block, ef_real *panels);

/* sums [streamed_rows, held_rows], each from a quad of lanes. A vector thus serves several held
 * rows, and a tile more of them in one pass. */
void ef_multiply_quads(const ef_dots *dots, ef_real *panels);

#endif
