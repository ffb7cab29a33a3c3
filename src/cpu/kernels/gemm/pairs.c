#include "cpu/kernels/gemm/pairs.h"

#include <string.h>

/* Pairs that lie side by side already are transposed as if they were floats. */
static bool try_as_floats(const ef_matrix *matrix, const ef_region *region, ef_floats block) {
    char *const corner = ef_corner(matrix, region);
    if (matrix->row_stride != 1 || (matrix->column_stride | region->rows) % 2 != 0 ||
        matrix->column_stride == 0 || (uintptr_t)corner % sizeof(float) != 0)
        return false;
    ef_read_block(&(ef_matrix){corner, 0, 1, matrix->column_stride / 2, EF_F32},
                  &(ef_region){.rows = region->rows / 2, .columns = region->columns}, block);
    return true;
}

/* A widened bf16 is the upper half of a float. */
EF_INLINE ef_vector pair_of(ef_vector first, ef_vector second) {
    return (ef_vector)((ef_bits)first >> 16 | (ef_bits)second);
}

static void pair_rows(ef_lines from, ef_dtype dtype, int64_t rows, int64_t columns, ef_floats to) {
    for (int64_t i = 0; i < rows; i += 2)
        for (int64_t j = 0; j < columns; j += EF_LANES) {
            const ef_vector first = ef_read(ef_address(from, dtype, i, j), dtype, columns - j);
            const ef_vector second =
                i + 1 < rows ? ef_read(ef_address(from, dtype, i + 1, j), dtype, columns - j)
                             : ef_zero();
            ef_store(ef_row_of(to, i / 2) + j, pair_of(first, second));
        }
}

void ef_read_pairs_down(const ef_matrix *matrix, const ef_region *region, ef_floats block) {
    if (matrix->column_stride == 1) {
        pair_rows(ef_lines_of_matrix(matrix, region), EF_BF16, region->rows, region->columns,
                  block);
        return;
    }
    if (try_as_floats(matrix, region, block)) return;
    ef_buffer buffer;
    const ef_floats wide = ef_block_in(&buffer, region->columns);
    const int64_t height = EF_BUFFER_FLOATS / wide.stride & -2;
    for (int64_t row = 0; row < region->rows; row += height) {
        ef_region part = *region;
        part.row += row;
        part.rows = ef_min(height, region->rows - row);
        ef_read_block(matrix, &part, wide);
        pair_rows(ef_lines_of_floats(wide), EF_REAL_DTYPE, part.rows, part.columns,
                  ef_block_at(block, row / 2, 0));
    }
}

void ef_read_pairs_across(const ef_matrix *matrix, const ef_region *region, ef_floats block) {
    const ef_lines from = ef_lines_of_matrix(matrix, region);
    for (int64_t i = 0; i < region->rows; i++) {
        ef_row_of(block, i)[(region->columns - 1) / 2] = 0;
        memcpy(ef_row_of(block, i), ef_address(from, EF_BF16, i, 0),
               (size_t)region->columns * sizeof(uint16_t));
    }
}
