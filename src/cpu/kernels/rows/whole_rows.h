/* The row engine for operations that take their rows whole, as the norms do: a model's width always
 * fits a cache. They have numbers for each column too, and may sum their columns over all rows.
 *
 * Tensors are [entries, matrices, rows, columns]. A band is a few rows of one matrix, or a few
 * whole matrices of one entry. Bands are small, so that the passes over one and what they prefetch
 * of the next stay in the first-level cache. An operation therefore describes its passes once, and
 * then draws band after band.
 *
 * The shape alone groups the bands, each group keeps partial sums of its own, and those are added
 * in order, so the threads have no say in any bit. */
#ifndef EF_CPU_KERNELS_ROWS_WHOLE_ROWS_H
#define EF_CPU_KERNELS_ROWS_WHOLE_ROWS_H

#include "cpu/kernels/rows/formula.h"

enum { EF_BAND_BLOCKS = 3, EF_BAND_VECTORS = 3 };

/* An index or a stride for each axis but the columns. */
typedef struct ef_place {
    int64_t entry, matrix, row;
} ef_place;

/* A tensor whose columns are adjacent, or a block. The data of an absent one is null. */
typedef struct ef_rows {
    char *data;
    ef_place strides; /* in bytes */
    ef_dtype dtype;
    bool is_block; /* scratch that holds the current band alone */
    bool uncached; /* for stores; see ef_outgrows_caches */
} ef_rows;

/* A worker's way through the bands. Blocks, vectors and sums are padded. */
typedef struct ef_band {
    ef_place corner, next; /* the next one is to prefetch */
    ef_extents extents;    /* matrices, rows and columns; at first those of the largest band */
    ef_rows blocks[EF_BAND_BLOCKS];
    const ef_real *vectors[EF_BAND_VECTORS]; /* null if absent */
    ef_real *sums[EF_BAND_VECTORS];          /* to add the band's columns to; null if not wanted */

    const struct ef_band_plan *plan;
    ef_worker *worker;
    int64_t left; /* bands of the current group */
} ef_band;

/* False if none is left. */
bool ef_next_band(ef_band *band);

typedef struct ef_band_job {
    void (*operation)(const void *problem, ef_band *band); /* loops over ef_next_band */
    const void *problem;
    int64_t entries;
    ef_extents extents;
    int64_t element_bytes;                    /* summed over the tensors that it reads and writes */
    int blocks;                               /* how many it uses */
    bool one_matrix;                          /* at most, in a band */
    ef_matrix vectors[EF_BAND_VECTORS];       /* optional [1, columns] */
    ef_real offsets[EF_BAND_VECTORS];         /* that are added to them */
    const ef_epilogue *sums[EF_BAND_VECTORS]; /* optional: where the column sums go */
    double sum_scales[EF_BAND_VECTORS];       /* by which they are multiplied first */
} ef_band_job;

void ef_run_whole_rows(ef_call *call, const ef_band_job *job);

#endif
