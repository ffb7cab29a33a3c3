/* Loops along whole rows, a stretch of a few vectors at a time.
 *
 * The norms and RoPE have many optional terms, and each operand has a dtype of its own. A copy of
 * the loop for each case would be too many, and a test in every vector too slow. So a step tests
 * once for a whole stretch, and converts its operands as it goes. Steps are EF_INLINE and their
 * operands are local variables, so that the vectors stay in registers. */
#ifndef EF_CPU_KERNELS_ROWS_STRETCH_H
#define EF_CPU_KERNELS_ROWS_STRETCH_H

#include "cpu/kernels/rows/whole_rows.h"

/* Neighbouring vectors of a row, which is counted from its band's corner. */
typedef struct ef_stretch {
    int64_t matrix, i, j;
    int64_t row;   /* counted through all the matrices */
    int64_t count; /* of each vector's elements; only a single one may be short */

    /* These are constants of a loop. */
    int64_t vectors; /* 1, 2 or EF_BUNDLE */
    bool real;       /* every operand is known to be of ef_real */
    bool whole;      /* rows are known to be a whole number of stretches */
} ef_stretch;

_Static_assert(EF_BUNDLE == 4, "a stretch is at most two pairs");
enum { EF_SHORT_STRETCH = EF_LANES > 8 ? 2 : EF_BUNDLE }; /* vectors of at most 32 elements */

#define EF_EACH_VECTOR(k, at) EF_UNROLL for (int64_t k = 0; (k) < (at).vectors; (k)++)

typedef void ef_step(void *operands, ef_stretch at);

/* Takes a step at the start of each row. */
EF_INLINE void ef_each_row(ef_step *step, void *operands, ef_extents extents, ef_stretch at) {
    for (at.matrix = at.row = 0; at.matrix < extents.batch; at.matrix++)
        for (at.i = 0; at.i < extents.rows; at.i++, at.row++) step(operands, at);
}

/* Goes from `at` to column `end`, by stretches of that size and then by single vectors. */
EF_INLINE void ef_walk_row(ef_step *step, void *operands, ef_stretch at, int64_t end) {
    at.count = EF_LANES;
    for (; at.j + at.vectors * EF_LANES <= end; at.j += at.vectors * EF_LANES) step(operands, at);
    if (at.whole) return;
    for (at.vectors = 1; (at.count = end - at.j) > 0; at.j += EF_LANES) step(operands, at);
}

/* The same in every row. */
EF_INLINE void ef_walk_strip(ef_step *step, void *operands, ef_extents extents, ef_stretch at) {
    if (at.j >= extents.columns) return;
    for (at.matrix = at.row = 0; at.matrix < extents.batch; at.matrix++)
        for (at.i = 0; at.i < extents.rows; at.i++, at.row++)
            ef_walk_row(step, operands, at, extents.columns);
}

/* Over all of a band. The copies of the loop that know more keep more in registers, and are up to a
 * fifth faster. Rows that are not whole are seldom aligned, which short stretches bear better. */
EF_INLINE void ef_walk_rows(ef_step *step, void *operands, ef_extents extents, int64_t vectors,
                            bool real) {
    const bool whole = extents.columns % (vectors * EF_LANES) == 0;
    if (real && whole)
        ef_walk_strip(step, operands, extents,
                      (ef_stretch){.vectors = vectors, .real = true, .whole = true});
    else if (real)
        ef_walk_strip(step, operands, extents,
                      (ef_stretch){.vectors = EF_SHORT_STRETCH, .real = true});
    else if (whole)
        ef_walk_strip(step, operands, extents, (ef_stretch){.vectors = vectors, .whole = true});
    else
        ef_walk_strip(step, operands, extents, (ef_stretch){.vectors = vectors});
}

/* ---- Operands -------------------------------------------------------------------------------- */

EF_INLINE bool ef_is_real(const ef_rows *rows) {
    return !rows->dtype || rows->dtype == EF_REAL_DTYPE;
}

EF_INLINE int64_t ef_bytes_to(ef_place at, ef_place strides) {
    return at.entry * strides.entry + at.matrix * strides.matrix + at.row * strides.row;
}

/* The same from the band's corner on, as steps need it. */
EF_INLINE ef_rows ef_in_band(const ef_band *band, const ef_rows *rows) {
    const int64_t offset = rows->is_block ? 0 : ef_bytes_to(band->corner, rows->strides);
    return (ef_rows){rows->data ? rows->data + offset : NULL,
                     {0, rows->strides.matrix, rows->strides.row},
                     rows->dtype,
                     true,
                     rows->uncached};
}

EF_INLINE void *ef_vector_address(const ef_rows *rows, ef_dtype dtype, ef_stretch at, int64_t k) {
    const int64_t size = ef_element_size(dtype);
    char *first =
        rows->data + ef_bytes_to((ef_place){0, at.matrix, at.i}, rows->strides) + at.j * size;
    return first + k * EF_LANES * size;
}

EF_INLINE void ef_read_stretch_as(ef_dtype dtype, const ef_rows *from, ef_stretch at,
                                  ef_vector *x) {
    EF_EACH_VECTOR (k, at) x[k] = ef_read(ef_vector_address(from, dtype, at, k), dtype, at.count);
}

EF_INLINE void ef_write_stretch_as(ef_dtype dtype, const ef_rows *to, ef_stretch at,
                                   const ef_vector *x) {
    if (dtype == EF_BF16 && at.vectors > 1) {
        ef_store_bf16_pair(ef_vector_address(to, dtype, at, 0), x[0], x[1]);
        if (at.vectors > 2) ef_store_bf16_pair(ef_vector_address(to, dtype, at, 2), x[2], x[3]);
        return;
    }
    EF_EACH_VECTOR (k, at) ef_write(ef_vector_address(to, dtype, at, k), dtype, at.count, x[k]);
}

/* Lanes beyond the count get 0. */
EF_INLINE void ef_read_stretch(const ef_rows *from, ef_stretch at, ef_vector *x) {
    EF_WITH_DTYPE(ef_read_stretch_as, at.real ? EF_REAL_DTYPE : from->dtype, from, at, x);
}

EF_INLINE void ef_write_stretch(const ef_rows *to, ef_stretch at, const ef_vector *x) {
    if (to->uncached)
        EF_EACH_VECTOR (k, at) ef_store_uncached(ef_vector_address(to, EF_REAL_DTYPE, at, k), x[k]);
    else
        EF_WITH_DTYPE(ef_write_stretch_as, at.real ? EF_REAL_DTYPE : to->dtype, to, at, x);
}

/* Vector k of a stretch, from a row with a number for each column. */
EF_INLINE ef_vector ef_columns_at(const ef_real *numbers, ef_stretch at, int64_t k) {
    return ef_load_up_to(numbers + at.j + k * EF_LANES, at.count);
}

/* ---- Prefetching ----------------------------------------------------------------------------- */

/* Some of the next band, for a pass to prefetch in step with its own elements. The memory idles in
 * a pass that has none, so operations deal these out evenly, by halves if they have few. */
typedef struct ef_ahead {
    uintptr_t start;                 /* 0 for nothing */
    ef_place strides;                /* the tensor's */
    int64_t row_bytes, column_bytes; /* how far it moves as the pass does */
} ef_ahead;

enum { EF_AHEAD = 2 }; /* for each pass */

static inline ef_ahead ef_all_ahead(ef_rows rows) {
    if (!rows.data || rows.is_block || rows.uncached) return (ef_ahead){0};
    return (ef_ahead){(uintptr_t)rows.data, rows.strides, rows.strides.row,
                      ef_element_size(rows.dtype)};
}

/* Half 0 or 1 of each matrix's part if its rows have no gaps, or else of each row. */
static inline ef_ahead ef_half_ahead(const ef_band *band, ef_rows rows, int half) {
    ef_ahead ahead = ef_all_ahead(rows);
    ahead.column_bytes /= 2;
    int64_t bytes = band->extents.columns * ahead.column_bytes;
    if (ahead.row_bytes == 2 * bytes) {
        ahead.row_bytes = bytes;
        bytes *= band->extents.rows;
    }
    ahead.start += (uintptr_t)(half * bytes);
    return ahead;
}

/* The same from the next band's corner on, as steps need it. */
EF_INLINE ef_ahead ef_in_next_band(const ef_band *band, const ef_ahead *ahead) {
    return (ef_ahead){ahead->start + (uintptr_t)ef_bytes_to(band->next, ahead->strides),
                      {.matrix = ahead->strides.matrix},
                      ahead->row_bytes,
                      ahead->column_bytes};
}

/* Asks for as many lines as ef_real would fill. Repeats are cheaper than to count. */
EF_INLINE void ef_fetch_stretch(const ef_ahead *ahead, ef_stretch at) {
    EF_UNROLL for (int each = 0; each < EF_AHEAD; each++) {
        if (!ahead[each].start) continue;
        const uintptr_t first =
            ahead[each].start +
            (uintptr_t)(at.matrix * ahead[each].strides.matrix + at.i * ahead[each].row_bytes +
                        at.j * ahead[each].column_bytes);
        EF_EACH_VECTOR (k, at)
            if (ef_starts_line(k)) ef_prefetch(first + (uintptr_t)k * sizeof(ef_vector));
    }
}

#endif
