/* The loops over a tile of the row engine. An operation states a formula for one vector, and these
 * reduce it over each row or store it, whichever way the tile lies. Formulas are EF_INLINE and
 * their operands are local variables, so that all of it folds into the loop. Numbers for each row
 * stay in registers only if they come through a `restrict` parameter. */
#ifndef EF_CPU_KERNELS_ROWS_FORMULA_H
#define EF_CPU_KERNELS_ROWS_FORMULA_H

#include "cpu/kernels/rows/rows.h"

/* A vector of a tile's region: `count` elements from row i and column j on. */
typedef struct ef_spot {
    int64_t i, j, count;
    bool across;
    bool prefetches; /* once for each cache line is enough */
    ef_dtype dtype;  /* in which the result will be stored, if it is */
} ef_spot;

/* Lanes beyond the spot's count may get anything. */
typedef ef_vector ef_formula(const void *operands, ef_spot at);

EF_INLINE ef_vector ef_vector_at(ef_floats block, ef_spot at) {
    return ef_load_up_to(ef_row_of(block, at.i) + at.j, at.count);
}

/* From a number for each of the operation's rows, or for each of the tile's columns. */
EF_INLINE ef_vector ef_row_numbers(const ef_per_row *numbers, ef_spot at) {
    return at.across ? ef_load(numbers->of + at.j) : ef_splat(numbers->of[at.i]);
}

EF_INLINE ef_vector ef_column_numbers(const ef_real *numbers, ef_spot at) {
    return at.across ? ef_splat(numbers[at.i]) : ef_load_up_to(numbers + at.j, at.count);
}

EF_INLINE void ef_fetch(ef_stream stream, ef_spot at) {
    if (at.prefetches)
        ef_prefetch(stream.start +
                    (uintptr_t)(at.i * stream.row_bytes + at.j * stream.column_bytes));
}

/* ---- Reducing -------------------------------------------------------------------------------- */

/* The sum of a term over each row, or else its maximum, which ignores NaN. */
typedef struct ef_reducer {
    ef_formula *term;
    const void *operands;
    bool maximum;
    /* Optional: a long function of the term, which waits for the loads of a whole bundle. */
    ef_vector (*function)(const void *operands, ef_spot at, ef_vector term);
    ef_floats kept; /* optional and padded, for the terms; it may be one of the operands */
} ef_reducer;

enum {
    EF_RUN = 16,                  /* terms that a lane sums before they join its total */
    EF_SHORT_ROW = 12 * EF_LANES, /* up to here, rows are too short for bundles */
};

EF_INLINE ef_real ef_neutral(ef_reducer work) { return work.maximum ? -INFINITY : 0; }

/* A few vectors, side by side, that move along the operation's rows together. */
typedef struct ef_bundle {
    int vectors;
    ef_spot first;
    ef_vector results[EF_BUNDLE]; /* lane by lane */
} ef_bundle;

EF_INLINE ef_bundle ef_start_bundle(ef_reducer work, int vectors, ef_spot first) {
    const ef_vector neutral = ef_splat(ef_neutral(work));
    return (ef_bundle){vectors, first, {neutral, neutral, neutral, neutral}};
}

EF_INLINE ef_spot ef_spot_in(const ef_bundle *bundle, int64_t k) {
    const ef_spot at = bundle->first;
    return (ef_spot){at.i, at.j + k * EF_LANES, at.count, at.across,
                     .prefetches = ef_starts_line(k)};
}

EF_INLINE void ef_advance(ef_reducer work, ef_bundle *bundle) {
    ef_vector terms[EF_BUNDLE];
    EF_UNROLL for (int k = 0; k < bundle->vectors; k++) {
        terms[k] = work.term(work.operands, ef_spot_in(bundle, k));
    }
    EF_UNROLL for (int k = 0; k < bundle->vectors; k++) {
        const ef_spot at = ef_spot_in(bundle, k);
        ef_vector term = work.function ? work.function(work.operands, at, terms[k]) : terms[k];
        if (!at.across) term = ef_keep_up_to(term, at.count, ef_neutral(work));
        if (work.kept.data) ef_store(ef_row_of(work.kept, at.i) + at.j, term);
        bundle->results[k] = ef_join(work.maximum, term, bundle->results[k]);
    }
    bundle->first.i += bundle->first.across;
    bundle->first.j += bundle->first.across ? 0 : (int64_t)bundle->vectors * EF_LANES;
}

EF_INLINE void ef_advance_in_runs(ef_reducer work, ef_bundle *bundle, int64_t steps) {
    for (; work.maximum && steps > 0; steps--) ef_advance(work, bundle);
    for (; steps > 0; steps -= EF_RUN) {
        ef_bundle run = ef_start_bundle(work, bundle->vectors, bundle->first);
        for (int64_t left = ef_min(steps, EF_RUN); left > 0; left--) ef_advance(work, &run);
        bundle->first = run.first;
        EF_UNROLL for (int k = 0; k < bundle->vectors; k++) bundle->results[k] += run.results[k];
    }
}

/* Across a tile: of the rows in some vectors from lane j on, each of `count` lanes. */
EF_INLINE void ef_reduce_strip(ef_reducer work, int vectors, int64_t j, int64_t count,
                               int64_t steps, ef_real *results) {
    ef_bundle bundle = ef_start_bundle(work, vectors, (ef_spot){.j = j, count, .across = true});
    ef_advance_in_runs(work, &bundle, steps);
    EF_UNROLL for (int64_t k = 0; k < vectors; k++) {
        ef_store(results + j + k * EF_LANES, bundle.results[k]);
    }
}

EF_INLINE void ef_reduce_across(ef_reducer work, ef_region region, ef_real *results) {
    int64_t j = 0;
    for (; j + EF_BUNDLE_FLOATS <= region.columns; j += EF_BUNDLE_FLOATS)
        ef_reduce_strip(work, EF_BUNDLE, j, EF_LANES, region.rows, results);
    for (; j < region.columns; j += EF_LANES)
        ef_reduce_strip(work, 1, j, region.columns - j, region.rows, results);
}

/* Takes row i from column j on into `lanes`, a vector at a time. */
EF_INLINE ef_vector ef_finish_row(ef_reducer work, int64_t i, int64_t j, int64_t columns,
                                  ef_vector lanes) {
    ef_bundle rest = {1, {i, j, .count = EF_LANES}, {lanes}};
#pragma GCC unroll 1
    while (rest.first.j + EF_LANES <= columns) ef_advance(work, &rest);
    rest.first.count = columns & (EF_LANES - 1);
    if (rest.first.count > 0) ef_advance(work, &rest);
    return rest.results[0];
}

EF_INLINE ef_real ef_reduce_long_row(ef_reducer work, int64_t i, int64_t columns) {
    ef_bundle bulk = ef_start_bundle(work, EF_BUNDLE, (ef_spot){.i = i, .count = EF_LANES});
    ef_advance_in_runs(work, &bulk, columns / EF_BUNDLE_FLOATS);
    const ef_vector lanes =
        ef_join(work.maximum, ef_join(work.maximum, bulk.results[0], bulk.results[1]),
                ef_join(work.maximum, bulk.results[2], bulk.results[3]));
    return ef_join_lanes(work.maximum, ef_finish_row(work, i, bulk.first.j, columns, lanes));
}

/* Of at most EF_LANES rows. The lanes of so many are cheaper to transpose, and those of fewer to
 * fold one by one. Both give the same bits. */
EF_INLINE void ef_reduce_short_rows(ef_reducer work, int64_t first, int64_t rows, int64_t columns,
                                    ef_real *results) {
    ef_vector lanes[EF_LANES], square[EF_LANES];
    for (int64_t i = 0; i < rows; i++)
        lanes[i] = ef_finish_row(work, first + i, 0, columns, ef_splat(ef_neutral(work)));
    if (rows < EF_LANES) {
        for (int64_t i = 0; i < rows; i++) results[i] = ef_join_lanes(work.maximum, lanes[i]);
        return;
    }
    EF_UNROLL for (int k = 0; k < EF_LANES; k++) square[k] = lanes[k];
    ef_transpose_square(square);
    EF_UNROLL for (int k = EF_LANES - 1; k > 0; k--) {
        const int to = k - (1 << (31 - __builtin_clz((unsigned)k)));
        square[to] = ef_join(work.maximum, square[to], square[k]);
    }
    ef_store(results, square[0]);
}

EF_INLINE void ef_reduce_along(ef_reducer work, ef_region region, ef_real *results) {
    const int64_t rows = region.rows, columns = region.columns;
    if (columns > EF_SHORT_ROW)
        for (int64_t i = 0; i < rows; i++) results[i] = ef_reduce_long_row(work, i, columns);
    else
        for (int64_t i = 0; i < rows; i += EF_LANES)
            ef_reduce_short_rows(work, i, ef_min(EF_LANES, rows - i), columns, results + i);
}

/* A row's bits do not depend on its neighbours. */
EF_INLINE void ef_reduce_tile(const ef_row_tile *tile, ef_reducer work, ef_per_row *results) {
    if (tile->across)
        ef_reduce_across(work, tile->region, results->of);
    else
        ef_reduce_along(work, tile->region, results->of);
}

/* ---- Storing --------------------------------------------------------------------------------- */

/* Where a tile's results go: to a block, or to a matrix whose column stride is 1. */
typedef struct ef_target {
    ef_lines lines;
    ef_dtype dtype;
} ef_target;

static inline ef_target ef_block_target(ef_floats block) {
    return (ef_target){ef_lines_of_floats(block), EF_REAL_DTYPE};
}

static inline ef_target ef_matrix_target(const ef_matrix *matrix, const ef_region *region) {
    return (ef_target){ef_lines_of_matrix(matrix, region), matrix->dtype};
}

EF_INLINE void ef_store_rows(ef_dtype dtype, bool across, ef_region region, ef_formula *result,
                             const void *operands, ef_target to) {
    const int64_t whole = region.columns & -EF_LANES;
    for (int64_t i = 0; i < region.rows; i++) {
        for (int64_t j = 0; j < whole; j += EF_LANES)
            ef_write(ef_address(to.lines, dtype, i, j), dtype, EF_LANES,
                     result(operands, (ef_spot){i, j, EF_LANES, across, true, dtype}));
        const ef_spot rest = {i, whole, region.columns & (EF_LANES - 1), across, true, dtype};
        if (rest.count > 0)
            ef_write(ef_address(to.lines, dtype, i, whole), dtype, rest.count,
                     result(operands, rest));
    }
}

/* The target may be one of the operands. */
EF_INLINE void ef_store_tile(const ef_row_tile *tile, ef_formula *result, const void *operands,
                             ef_target to) {
    if (tile->across)
        EF_WITH_DTYPE(ef_store_rows, to.dtype, true, tile->region, result, operands, to);
    else
        EF_WITH_DTYPE(ef_store_rows, to.dtype, false, tile->region, result, operands, to);
}

enum { EF_UNCACHED_ELEMENTS = 8 << 20 };

/* An output that no cache could hold is best not read before it is written, which saves a quarter
 * or a third of the traffic. That takes whole cache lines, and is no gain in place. */
static inline bool ef_outgrows_caches(const ef_matrix *output, int64_t elements,
                                      const ef_region *region) {
    enum { LINE = EF_CACHE_LINE / sizeof(ef_real) };
    return elements >= EF_UNCACHED_ELEMENTS && ef_is_block(output) &&
           (uintptr_t)ef_corner(output, region) % EF_CACHE_LINE == 0 &&
           region->columns % LINE == 0 && output->row_stride % LINE == 0;
}

EF_INLINE void ef_stream_rows(bool across, ef_region region, ef_formula *result,
                              const void *operands, ef_floats to, bool uncached) {
    for (int64_t i = 0; i < region.rows; i++)
        for (int64_t j = 0; j < region.columns; j += EF_LANES) {
            const ef_spot at = {i, j, region.columns - j, across, true, EF_REAL_DTYPE};
            const ef_vector x = result(operands, at);
            if (uncached)
                ef_store_uncached(ef_row_of(to, i) + j, x);
            else
                ef_store_up_to(ef_row_of(to, i) + j, at.count, x);
        }
}

/* The same for a formula that is all memory traffic. Along long rows, the tighter loop asks for
 * lines faster than they can come, and is up to 15% slower. See above for `uncached`. */
EF_INLINE void ef_stream_tile(const ef_row_tile *tile, ef_formula *result, const void *operands,
                              ef_target to, bool uncached) {
    const ef_floats block = ef_block_of_lines(to.lines);
    if (!uncached && (to.dtype != EF_REAL_DTYPE || tile->region.columns <= EF_SHORT_ROW))
        ef_store_tile(tile, result, operands, to);
    else if (tile->across)
        ef_stream_rows(true, tile->region, result, operands, block, uncached);
    else
        ef_stream_rows(false, tile->region, result, operands, block, uncached);
    if (uncached) ef_drain();
}

#endif
