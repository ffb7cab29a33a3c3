#include "cpu/kernels/tile.h"

_Static_assert(EF_TILE_ROWS <= 6 && EF_TILE_VECTORS <= 4 && EF_DOT_ROWS <= 4,
               "the switches below cover every size of tile");

/* Outer products: each step multiplies a few vectors of b by one element from each row of a. */
EF_INLINE void multiply_tile(int rows, int vectors, ef_dtype dtype, const ef_strip *strip,
                             const char *b, float *sums) {
    const int64_t vector_bytes = EF_LANES * ef_element_size(dtype), b_stride = strip->b_stride;
    const ef_block a = strip->a;
    ef_vector tile[EF_TILE_ROWS][EF_TILE_VECTORS];
    EF_UNROLL for (int i = 0; i < rows; i++) {
        EF_UNROLL for (int j = 0; j < vectors; j++) tile[i][j] = ef_zero();
    }
    for (int64_t k = 0; k < strip->depth; k++, b += b_stride) {
        ef_vector b_row[EF_TILE_VECTORS];
        EF_UNROLL for (int j = 0; j < vectors; j++) b_row[j] = ef_load(b + j * vector_bytes, dtype);
        EF_UNROLL for (int i = 0; i < rows; i++) {
            const ef_vector element = ef_splat(ef_row_of(a, i)[k]);
            EF_UNROLL for (int j = 0; j < vectors; j++) {
                tile[i][j] = ef_fma(element, b_row[j], tile[i][j]);
            }
        }
    }
    const int64_t sums_stride = strip->sums.stride;
    const bool continues = strip->continues;
    EF_UNROLL for (int i = 0; i < rows; i++) {
        EF_UNROLL for (int64_t j = 0; j < vectors; j++) {
            float *sum = sums + i * sums_stride + j * EF_LANES;
            ef_store(sum, EF_F32, continues ? tile[i][j] + ef_load(sum, EF_F32) : tile[i][j]);
        }
    }
}

EF_INLINE void multiply_tiles(int rows, const ef_strip *strip, int64_t panel_stride) {
    if (rows > EF_TILE_ROWS) return;
    const char *b = strip->b;
    for (int64_t column = 0; column < strip->columns; column += EF_TILE_COLUMNS) {
        const int64_t vectors = ef_padded(strip->columns - column) / EF_LANES;
        float *sums = strip->sums.data + column;
        if (strip->b_dtype == EF_BF16)
            multiply_tile(rows, EF_TILE_VECTORS, EF_BF16, strip, b, sums);
        else if (strip->b_dtype == EF_F16)
            multiply_tile(rows, EF_TILE_VECTORS, EF_F16, strip, b, sums);
        else if (vectors >= EF_TILE_VECTORS)
            multiply_tile(rows, EF_TILE_VECTORS, EF_F32, strip, b, sums);
        else if (vectors == 3 && EF_TILE_VECTORS > 3)
            multiply_tile(rows, 3, EF_F32, strip, b, sums);
        else if (vectors == 2 && EF_TILE_VECTORS > 2)
            multiply_tile(rows, 2, EF_F32, strip, b, sums);
        else
            multiply_tile(rows, 1, EF_F32, strip, b, sums);
        b += panel_stride;
    }
}

void ef_multiply_tiles(const ef_strip *strip, int64_t panel_stride) {
    switch (strip->rows) {
    case 1: multiply_tiles(1, strip, panel_stride); break;
    case 2: multiply_tiles(2, strip, panel_stride); break;
    case 3: multiply_tiles(3, strip, panel_stride); break;
    case 4: multiply_tiles(4, strip, panel_stride); break;
    case 5: multiply_tiles(5, strip, panel_stride); break;
    default: multiply_tiles(6, strip, panel_stride); break;
    }
}

typedef ef_vector dot_tile[EF_DOT_ROWS][EF_DOT_COLUMNS];

/* One vector of depth, or the `count` elements that are left of it. */
EF_INLINE void step_dots(int rows, ef_dtype dtype, ef_block a, const char *const *b, int64_t k,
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
                             int64_t column) {
    if (rows > EF_DOT_ROWS) return;
    const int64_t columns = ef_min(EF_DOT_COLUMNS, strip->columns - column), depth = strip->depth;
    const ef_block a = ef_block_at(strip->a, row, 0), sums = ef_block_at(strip->sums, row, column);
    const char *b[EF_DOT_COLUMNS];
    dot_tile tile;
    EF_UNROLL for (int j = 0; j < EF_DOT_COLUMNS; j++) {
        b[j] = strip->b + (column + ef_min(j, columns - 1)) * strip->b_stride;
        EF_UNROLL for (int i = 0; i < rows; i++) tile[i][j] = ef_zero();
    }
    int64_t k = 0;
    for (; k + EF_LANES <= depth; k += EF_LANES) step_dots(rows, dtype, a, b, k, EF_LANES, tile);
    if (k < depth) step_dots(rows, dtype, a, b, k, depth % EF_LANES, tile);
    EF_UNROLL for (int i = 0; i < rows; i++) {
        EF_UNROLL for (int j = 0; j < EF_DOT_COLUMNS; j++) {
            if (j < columns) ef_row_of(sums, i)[j] += ef_lane_sum(tile[i][j]);
        }
    }
}

EF_INLINE void multiply_all_dots(ef_dtype dtype, const ef_strip *strip) {
    for (int64_t column = 0; column < strip->columns; column += EF_DOT_COLUMNS)
        for (int64_t row = 0; row < strip->rows; row += EF_DOT_ROWS)
            switch (ef_min(EF_DOT_ROWS, strip->rows - row)) {
            case 1: multiply_dots(1, dtype, strip, row, column); break;
            case 2: multiply_dots(2, dtype, strip, row, column); break;
            case 3: multiply_dots(3, dtype, strip, row, column); break;
            default: multiply_dots(4, dtype, strip, row, column); break;
            }
}

void ef_multiply_dots(const ef_strip *strip) {
    for (int64_t i = 0; !strip->continues && i < strip->rows; i++)
        for (int64_t j = 0; j < strip->columns; j += EF_LANES)
            ef_store(ef_row_of(strip->sums, i) + j, EF_F32, ef_zero());
    if (strip->b_dtype == EF_F32)
        multiply_all_dots(EF_F32, strip);
    else if (strip->b_dtype == EF_BF16)
        multiply_all_dots(EF_BF16, strip);
    else
        multiply_all_dots(EF_F16, strip);
}
