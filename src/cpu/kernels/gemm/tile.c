#include "cpu/kernels/gemm/tile.h"

_Static_assert(EF_TILE_ROWS == 6 && EF_TILE_VECTORS <= 4,
               "the switches below cover every size of tile");

enum { BEAT = 16 }; /* iterations along K between prefetches */

typedef ef_vector outer_tile[EF_TILE_ROWS][EF_TILE_VECTORS];

/* In place of b's dtype, for pairs of bf16. */
#define PAIRS ((ef_dtype)0)

EF_INLINE ef_vector multiply_add(ef_dtype dtype, ef_vector a, ef_vector b, ef_vector sums) {
#ifdef EF_MULTIPLIES_PAIRS
    if (dtype == PAIRS) return ef_fma_pairs(a, b, sums);
#endif
    (void)dtype;
    return ef_fma(a, b, sums);
}

/* A few vectors of b times one element from each row of a. */
EF_INLINE void accumulate_tile(int rows, int vectors, ef_dtype dtype, const ef_real *a,
                               int64_t a_stride, const char *b, outer_tile tile) {
    const ef_dtype stored = dtype == PAIRS ? EF_REAL_DTYPE : dtype;
    ef_vector b_row[EF_TILE_VECTORS];
    EF_UNROLL for (int64_t j = 0; j < vectors; j++) {
        b_row[j] = ef_read(b + j * EF_LANES * ef_element_size(stored), stored, EF_LANES);
    }
    EF_UNROLL for (int i = 0; i < rows; i++) {
        const ef_vector element = ef_splat(a[i * a_stride]);
        EF_UNROLL for (int j = 0; j < vectors; j++) tile[i][j] =
            multiply_add(dtype, element, b_row[j], tile[i][j]);
    }
}

EF_INLINE void add_to_tile(int rows, int vectors, outer_tile tile, ef_floats terms) {
    EF_UNROLL for (int i = 0; i < rows; i++) {
        EF_UNROLL for (int64_t j = 0; j < vectors; j++) tile[i][j] +=
            ef_load(ef_row_of(terms, i) + j * EF_LANES);
    }
}

EF_INLINE void store_tile(int rows, int vectors, outer_tile tile, ef_floats sums) {
    EF_UNROLL for (int i = 0; i < rows; i++) {
        EF_UNROLL for (int64_t j = 0; j < vectors; j++)
            ef_store(ef_row_of(sums, i) + j * EF_LANES, tile[i][j]);
    }
}

EF_INLINE void multiply_tile(int rows, int vectors, ef_dtype dtype, const ef_strip *strip,
                             int64_t row, int64_t column, const char *b) {
    if (vectors > EF_TILE_VECTORS) return;
    const int64_t a_stride = strip->a_is_transposed ? 1 : strip->a.stride;
    const int64_t a_step = strip->a_is_transposed ? strip->a.stride : 1, b_stride = strip->b_stride;
    outer_tile tile;
    EF_UNROLL for (int i = 0; i < rows; i++) {
        EF_UNROLL for (int j = 0; j < vectors; j++) tile[i][j] = ef_zero();
    }
    const ef_real *a = strip->a.data + row * a_stride;
    int64_t left = strip->k;
    do {
        int64_t steps = strip->ahead->lines_per_beat ? ef_min(BEAT, left) : left;
        left -= steps;
        ef_beat(strip->ahead);
        do {
            accumulate_tile(rows, vectors, dtype, a, a_stride, b, tile);
            a += a_step;
            b += b_stride;
        } while (--steps > 0);
    } while (left > 0);

    if (strip->continues) add_to_tile(rows, vectors, tile, ef_block_at(strip->sums, row, column));
    if (strip->addend.data)
        add_to_tile(rows, vectors, tile, ef_block_at(strip->addend, row, column));
    const ef_floats results = strip->results.data ? strip->results : strip->sums;
    store_tile(rows, vectors, tile, ef_block_at(results, row, column));
}

EF_INLINE void multiply_panel(ef_dtype dtype, int vectors, const ef_strip *strip, int64_t column,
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

/* A 16-bit b is read in place, which only whole panels are. */
EF_INLINE void multiply_any_panel(ef_dtype dtype, int64_t vectors, const ef_strip *strip,
                                  int64_t column, const char *b) {
    if (vectors >= EF_TILE_VECTORS || dtype == EF_BF16 || dtype == EF_F16)
        multiply_panel(dtype, EF_TILE_VECTORS, strip, column, b);
    else if (vectors == 3)
        multiply_panel(dtype, 3, strip, column, b);
    else if (vectors == 2)
        multiply_panel(dtype, 2, strip, column, b);
    else
        multiply_panel(dtype, 1, strip, column, b);
}

void ef_multiply_tiles(const ef_strip *strip, int64_t panel_stride) {
    ef_pace_lookahead(strip->ahead, ef_divide_up(strip->rows, EF_TILE_ROWS) *
                                        ef_divide_up(strip->columns, EF_TILE_COLUMNS) *
                                        ef_divide_up(strip->k, BEAT));
    for (int64_t column = 0; column < strip->columns; column += EF_TILE_COLUMNS) {
        const char *b = strip->b + column / EF_TILE_COLUMNS * panel_stride;
        const int64_t vectors = ef_padded(strip->columns - column) / EF_LANES;
#ifdef EF_MULTIPLIES_PAIRS
        if (strip->is_paired) {
            multiply_any_panel(PAIRS, vectors, strip, column, b);
            continue;
        }
#endif
        EF_WITH_DTYPE(multiply_any_panel, strip->b_dtype, vectors, strip, column, b);
    }
}
