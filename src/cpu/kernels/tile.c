#include "cpu/kernels/tile.h"

_Static_assert(EF_TILE_ROWS == 6 && EF_TILE_VECTORS <= 4 && EF_DOT_ROWS <= 4,
               "the switches below cover every size of tile");

enum { BEAT = 16 }; /* steps of a tile between prefetches */

typedef ef_vector outer_tile[EF_TILE_ROWS][EF_TILE_VECTORS];

/* A few vectors of b times one element from each row of a. */
EF_INLINE void step_tile(int rows, int vectors, ef_dtype dtype, const float *a, int64_t a_stride,
                         const char *b, outer_tile tile) {
    ef_vector b_row[EF_TILE_VECTORS];
    EF_UNROLL for (int64_t j = 0; j < vectors; j++) {
        b_row[j] = ef_load(b + j * EF_LANES * ef_element_size(dtype), dtype);
    }
    EF_UNROLL for (int i = 0; i < rows; i++) {
        const ef_vector element = ef_splat(a[i * a_stride]);
        EF_UNROLL for (int j = 0; j < vectors; j++) tile[i][j] =
            ef_fma(element, b_row[j], tile[i][j]);
    }
}

EF_INLINE void store_tile(int rows, int vectors, outer_tile tile, ef_floats sums, bool adds) {
    EF_UNROLL for (int i = 0; i < rows; i++) {
        EF_UNROLL for (int64_t j = 0; j < vectors; j++) {
            float *sum = ef_row_of(sums, i) + j * EF_LANES;
            ef_store(sum, EF_F32, adds ? tile[i][j] + ef_load(sum, EF_F32) : tile[i][j]);
        }
    }
}

/* Outer products. */
EF_INLINE void multiply_tile(int rows, int vectors, ef_dtype dtype, const ef_strip *strip,
                             int64_t row, int64_t column, const char *b) {
    if (vectors > EF_TILE_VECTORS) return;
    const int64_t a_stride = strip->a.stride, b_stride = strip->b_stride;
    outer_tile tile;
    EF_UNROLL for (int i = 0; i < rows; i++) {
        EF_UNROLL for (int j = 0; j < vectors; j++) tile[i][j] = ef_zero();
    }
    const float *a = ef_row_of(strip->a, row), *const last = a + strip->depth;
    do {
        ef_beat(strip->ahead);
        const float *const end = a + ef_min(BEAT, last - a);
        do {
            step_tile(rows, vectors, dtype, a, a_stride, b, tile);
            b += b_stride;
        } while (++a < end);
    } while (a < last);

    const ef_floats sums = ef_block_at(strip->sums, row, column);
    if (strip->continues)
        store_tile(rows, vectors, tile, sums, true);
    else
        store_tile(rows, vectors, tile, sums, false);
}

EF_INLINE void multiply_panel(int vectors, ef_dtype dtype, const ef_strip *strip, int64_t column,
                              const char *b) {
    for (int64_t row = 0; row < strip->rows; row += EF_TILE_ROWS) switch (strip->rows - row) {
        case 1: multiply_tile(1, vectors, dtype, strip, row, column, b); break;
        case 2: multiply_tile(2, vectors, dtype, strip, row, column, b); break;
        case 3: multiply_tile(3, vectors, dtype, strip, row, column, b); break;
        case 4: multiply_tile(4, vectors, dtype, strip, row, column, b); break;
        case 5: multiply_tile(5, vectors, dtype, strip, row, column, b); break;
        default: multiply_tile(6, vectors, dtype, strip, row, column, b); break;
        }
}

void ef_multiply_tiles(const ef_strip *strip, int64_t panel_stride) {
    ef_pace_lookahead(strip->ahead, ef_divide_up(strip->rows, EF_TILE_ROWS) *
                                        ef_divide_up(strip->columns, EF_TILE_COLUMNS) *
                                        ef_divide_up(strip->depth, BEAT));
    for (int64_t column = 0; column < strip->columns; column += EF_TILE_COLUMNS) {
        const char *b = strip->b + column / EF_TILE_COLUMNS * panel_stride;
        const int64_t vectors = ef_padded(strip->columns - column) / EF_LANES;
        if (strip->b_dtype == EF_BF16)
            multiply_panel(EF_TILE_VECTORS, EF_BF16, strip, column, b);
        else if (strip->b_dtype == EF_F16)
            multiply_panel(EF_TILE_VECTORS, EF_F16, strip, column, b);
        else if (vectors >= EF_TILE_VECTORS)
            multiply_panel(EF_TILE_VECTORS, EF_F32, strip, column, b);
        else if (vectors == 3)
            multiply_panel(3, EF_F32, strip, column, b);
        else if (vectors == 2)
            multiply_panel(2, EF_F32, strip, column, b);
        else
            multiply_panel(1, EF_F32, strip, column, b);
    }
}

typedef ef_vector dot_tile[EF_DOT_ROWS][EF_DOT_COLUMNS];

/* One vector of depth, or the `count` elements that are left of it. */
EF_INLINE void step_dots(int rows, ef_dtype dtype, ef_floats a, const char *const *b, int64_t k,
                         int64_t count, dot_tile tile) {
    ef_vector b_parts[EF_DOT_COLUMNS];
    EF_UNROLL for (int j = 0; j < EF_DOT_COLUMNS; j++) {
        b_parts[j] = ef_load_up_to(b[j] + k * ef_element_size(dtype), dtype, count);
    }
    EF_UNROLL for (int i = 0; i < rows; i++) {
        const ef_vector a_part = ef_load_up_to(ef_row_of(a, i) + k, EF_F32, count);
        EF_UNROLL for (int j = 0; j < EF_DOT_COLUMNS; j++) {
            tile[i][j] = ef_fma(a_part, b_parts[j], tile[i][j]);
        }
    }
}

/* Inner products: each sum is a vector along the depth, whose lanes are added at the end. */
EF_INLINE void multiply_dots(int rows, ef_dtype dtype, const ef_strip *strip, int64_t row,
                             int64_t column, int64_t pace) {
    if (rows > EF_DOT_ROWS) return;
    const int64_t columns = ef_min(EF_DOT_COLUMNS, strip->columns - column), depth = strip->depth;
    const ef_floats a = ef_block_at(strip->a, row, 0), sums = ef_block_at(strip->sums, row, column);
    const char *b[EF_DOT_COLUMNS];
    dot_tile tile;
    EF_UNROLL for (int j = 0; j < EF_DOT_COLUMNS; j++) {
        b[j] = strip->b + (column + ef_min(j, columns - 1)) * strip->b_stride;
        EF_UNROLL for (int i = 0; i < rows; i++) tile[i][j] = ef_zero();
    }

    /* The tiles that share these rows of b each prefetch their part of the next ones, `pace` bytes
     * a step. */
    int64_t ahead =
        EF_DOT_COLUMNS * strip->b_stride + row / EF_DOT_ROWS * (depth / EF_LANES) * pace;
    int64_t k = 0;
    for (; pace > 0 && k + EF_LANES <= depth; k += EF_LANES, ahead += pace) {
        EF_UNROLL for (int j = 0; j < EF_DOT_COLUMNS; j++)
            ef_prefetch((uintptr_t)b[j] + (uintptr_t)ahead);
        step_dots(rows, dtype, a, b, k, EF_LANES, tile);
    }
    for (; k + EF_LANES <= depth; k += EF_LANES) step_dots(rows, dtype, a, b, k, EF_LANES, tile);
    if (k < depth) step_dots(rows, dtype, a, b, k, depth % EF_LANES, tile);
    EF_UNROLL for (int i = 0; i < rows; i++) {
        EF_UNROLL for (int j = 0; j < EF_DOT_COLUMNS; j++) {
            if (j < columns) ef_row_of(sums, i)[j] += ef_lane_sum(tile[i][j]);
        }
    }
}

EF_INLINE void multiply_all_dots(ef_dtype dtype, const ef_strip *strip, int64_t pace) {
    for (int64_t column = 0; column < strip->columns; column += EF_DOT_COLUMNS)
        for (int64_t row = 0; row < strip->rows; row += EF_DOT_ROWS)
            switch (ef_min(EF_DOT_ROWS, strip->rows - row)) {
            case 1: multiply_dots(1, dtype, strip, row, column, pace); break;
            case 2: multiply_dots(2, dtype, strip, row, column, pace); break;
            case 3: multiply_dots(3, dtype, strip, row, column, pace); break;
            default: multiply_dots(4, dtype, strip, row, column, pace); break;
            }
}

void ef_multiply_dots(const ef_strip *strip, bool prefetches_b) {
    const int64_t vector_bytes = EF_LANES * ef_element_size(strip->b_dtype);
    const int64_t pace = prefetches_b ? vector_bytes / ef_divide_up(strip->rows, EF_DOT_ROWS) : 0;
    for (int64_t i = 0; !strip->continues && i < strip->rows; i++)
        for (int64_t j = 0; j < strip->columns; j += EF_LANES)
            ef_store(ef_row_of(strip->sums, i) + j, EF_F32, ef_zero());
    if (strip->b_dtype == EF_F32)
        multiply_all_dots(EF_F32, strip, pace);
    else if (strip->b_dtype == EF_BF16)
        multiply_all_dots(EF_BF16, strip, pace);
    else
        multiply_all_dots(EF_F16, strip, pace);
}
