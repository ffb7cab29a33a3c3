/* Moving rectangles between a matrix of any dtype and strides, and rows of ef_real. Only these
 * functions know about layouts, so packing, epilogues and row kernels all accept every one. */
#ifndef EF_CPU_KERNELS_BLOCK_H
#define EF_CPU_KERNELS_BLOCK_H

#include <stdalign.h>

#include "cpu/kernels/kernels.h"

/* A rectangle of one matrix of a batch. */
typedef struct ef_region {
    int64_t batch, row, column;
    int64_t rows, columns;
} ef_region;

static inline ef_extents ef_transposed_extents(ef_extents extents) {
    return (ef_extents){extents.batch, extents.columns, extents.rows};
}

static inline ef_region ef_transposed_region(ef_region region) {
    return (ef_region){region.batch, region.column, region.row, region.columns, region.rows};
}

static inline void ef_exchange_batch_and_rows(ef_matrix *matrix) {
    const int64_t batch_stride = matrix->batch_stride;
    matrix->batch_stride = matrix->row_stride;
    matrix->row_stride = batch_stride;
}

/* Rows in the arithmetic's dtype. A block is padded if each row has room for whole vectors. */
typedef struct ef_floats {
    ef_real *data;
    int64_t stride;
} ef_floats;

/* Room for a padded block that stays in the first-level cache. */
enum { EF_BUFFER_FLOATS = 16384 / sizeof(ef_real) };
typedef struct ef_buffer {
    alignas(EF_CACHE_LINE) ef_real data[EF_BUFFER_FLOATS];
} ef_buffer;

static inline int64_t ef_padded(int64_t columns) { return (columns + EF_LANES - 1) & -EF_LANES; }

static inline ef_floats ef_block_in(ef_buffer *buffer, int64_t columns) {
    return (ef_floats){buffer->data, ef_padded(columns)};
}

static inline ef_real *ef_row_of(ef_floats block, int64_t row) {
    return block.data + row * block.stride;
}

static inline ef_floats ef_block_at(ef_floats block, int64_t row, int64_t column) {
    return (ef_floats){ef_row_of(block, row) + column, block.stride};
}

/* Of padded blocks. */
static inline void ef_scale_row(ef_real *row, int64_t columns, ef_real factor) {
    for (int64_t j = 0; j < columns; j += EF_LANES) ef_store(row + j, ef_load(row + j) * factor);
}

static inline void ef_scale_rows(ef_floats block, int64_t rows, int64_t columns, ef_real factor) {
    for (int64_t i = 0; factor != 1 && i < rows; i++)
        ef_scale_row(ef_row_of(block, i), columns, factor);
}

static inline char *ef_corner(const ef_matrix *matrix, const ef_region *region) {
    return ef_element(matrix, region->batch, region->row, region->column);
}

/* Fills a padded block, with zeros in the padding. An absent matrix reads as zeros. */
void ef_read_block(const ef_matrix *matrix, const ef_region *region, ef_floats block);

/* Stores a padded block. */
void ef_write_block(const ef_matrix *matrix, const ef_region *region, ef_floats block);

static inline bool ef_is_block(const ef_matrix *matrix) {
    return matrix->dtype == EF_REAL_DTYPE && matrix->column_stride == 1;
}

/* The region in place, and so not padded, if it is such a block. Otherwise `spare`. */
static inline ef_floats ef_block_or(const ef_matrix *matrix, const ef_region *region,
                                    ef_floats spare) {
    if (!ef_is_block(matrix)) return spare;
    return (ef_floats){(void *)ef_corner(matrix, region), matrix->row_stride};
}

/* The region's values, for reading: in place if possible, or else copied to `spare`. */
static inline ef_floats ef_view_block(const ef_matrix *matrix, const ef_region *region,
                                      ef_floats spare) {
    if (ef_is_block(matrix)) return ef_block_or(matrix, region, spare);
    const bool repeats = matrix->row_stride == 0;
    if (repeats) spare.stride = 0;
    ef_read_block(matrix,
                  repeats
                      ? &(ef_region){region->batch, region->row, region->column, 1, region->columns}
                      : region,
                  spare);
    return spare;
}

/* Rows of any dtype, for loops that convert as they go. */
typedef struct ef_lines {
    char *data;
    int64_t stride; /* in bytes */
} ef_lines;

static inline ef_lines ef_lines_of_matrix(const ef_matrix *matrix, const ef_region *region) {
    return (ef_lines){ef_corner(matrix, region),
                      matrix->row_stride * ef_element_size(matrix->dtype)};
}

static inline ef_lines ef_lines_of_floats(ef_floats block) {
    return (ef_lines){(char *)block.data, block.stride * (int64_t)sizeof(ef_real)};
}

static inline ef_floats ef_block_of_lines(ef_lines lines) {
    return (ef_floats){(void *)lines.data, lines.stride / (int64_t)sizeof(ef_real)};
}

EF_INLINE char *ef_address(ef_lines rows, ef_dtype dtype, int64_t row, int64_t column) {
    return rows.data + row * rows.stride + column * ef_element_size(dtype);
}

/* Extents cut into regions, which are numbered along columns, then rows, then the batch. */
typedef struct ef_grid {
    ef_extents extents;
    int64_t rows, columns; /* of a whole region */
    int64_t down, across;  /* regions in one matrix */
} ef_grid;

static inline int64_t ef_count_parts(int64_t extent, int64_t part) {
    return extent <= part ? 1 : ef_divide_up(extent, part);
}

static inline ef_grid ef_make_grid(ef_extents extents, int64_t rows, int64_t columns) {
    return (ef_grid){extents, rows, columns, ef_count_parts(extents.rows, rows),
                     ef_count_parts(extents.columns, columns)};
}

static inline int64_t ef_count_regions(const ef_grid *grid) {
    return grid->extents.batch * grid->down * grid->across;
}

static inline ef_region ef_region_of(const ef_grid *grid, int64_t index) {
    /* Most grids need few of the divisions. */
    const int64_t band = grid->across == 1 ? index : index / grid->across;
    const int64_t batch = grid->down == 1 ? band : band < grid->down ? 0 : band / grid->down;
    const int64_t row = (band - batch * grid->down) * grid->rows;
    const int64_t column = (index - band * grid->across) * grid->columns;
    return (ef_region){batch, row, column, ef_min(grid->rows, grid->extents.rows - row),
                       ef_min(grid->columns, grid->extents.columns - column)};
}

#endif
