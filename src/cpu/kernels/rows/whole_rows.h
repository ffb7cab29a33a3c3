/* The row engine for operations that take their rows whole, as the norms do: a model's width always
 * fits a cache. They have numbers for each column too, and may sum their columns over all rows.
 *
 * Vectors run along the rows. The shape alone groups the bands, each group keeps partial sums of
 * its own, and those are added in order, so the threads have no say in any bit. */
#ifndef EF_CPU_KERNELS_ROWS_WHOLE_ROWS_H
#define EF_CPU_KERNELS_ROWS_WHOLE_ROWS_H

#include "cpu/kernels/rows/formula.h"

enum { EF_BAND_BLOCKS = 4, EF_BAND_VECTORS = 3 };

/* All of these are padded. Formulas add zeros where they lack a term, which is cheaper than to
 * test for it in every vector. */
typedef struct ef_band {
    ef_row_tile tile;
    ef_floats blocks[EF_BAND_BLOCKS]; /* scratch of the band's size */
    ef_floats zeros;
    const ef_real *vectors[EF_BAND_VECTORS];
    ef_real *sums[EF_BAND_VECTORS]; /* to add the band's columns to; null if not wanted */
} ef_band;

typedef struct ef_band_job {
    void (*operation)(const void *problem, const ef_band *band);
    const void *problem;
    ef_extents extents;
    int blocks;                               /* how many it uses */
    ef_matrix vectors[EF_BAND_VECTORS];       /* optional [1, columns] */
    ef_real offsets[EF_BAND_VECTORS];         /* that are added to them */
    const ef_epilogue *sums[EF_BAND_VECTORS]; /* optional: where the column sums go */
} ef_band_job;

void ef_run_whole_rows(ef_call *call, const ef_band_job *job);

/* A band's values of an optional matrix: zeros, in place, or in one of its blocks. */
static inline ef_floats ef_view_band(const ef_band *band, const ef_matrix *matrix, int block) {
    if (!ef_present(*matrix)) return band->zeros;
    if (!ef_is_block(matrix)) ef_read_block(matrix, &band->tile.region, band->blocks[block]);
    return ef_block_or(matrix, &band->tile.region, band->blocks[block]);
}

#endif
