/* The innermost loops of a product: tiles of sums that live in registers. */
#ifndef EF_CPU_KERNELS_TILE_H
#define EF_CPU_KERNELS_TILE_H

#include "cpu/kernels/lookahead.h"

#define ef_multiply_tiles EF_ISA(ef_multiply_tiles)
#define ef_multiply_dots EF_ISA(ef_multiply_dots)

enum { EF_TILE_COLUMNS = EF_TILE_VECTORS * EF_LANES };

/* sums [rows, columns] = a [rows, depth] times b, added to the earlier sums if `continues`. Each
 * call starts its own sums from zero, so the error grows with the number and the depth of the
 * blocks, not with their product. */
typedef struct ef_strip {
    int64_t rows, columns, depth;
    ef_floats a, sums; /* `sums` is padded */
    const char *b;
    ef_dtype b_dtype;
    int64_t b_stride; /* in bytes */
    bool continues;
    ef_lookahead *ahead; /* fetched during tiles, but not during dots */
} ef_strip;

/* As outer products. b is panels [depth, EF_TILE_COLUMNS] with rows b_stride apart, and
 * starts panel_stride bytes apart. A last, narrower panel must be f32 and padded. */
void ef_multiply_tiles(const ef_strip *strip, int64_t panel_stride);

/* As dot products. b is [columns, depth], with rows b_stride apart. */
void ef_multiply_dots(const ef_strip *strip, bool prefetches_b);

#endif
