#include "cpu/kernels/block.h"

#include "cpu/kernels/lookahead.h"

/* One side of a copy: `lines` runs of `length` adjacent elements, `stride` bytes apart. */
typedef struct runs {
    char *data;
    int64_t stride, lines, length;
} runs;

static runs rows_of(const ef_matrix *matrix, const ef_region *region) {
    return (runs){ef_corner(matrix, region), matrix->row_stride * ef_element_size(matrix->dtype),
                  region->rows, region->columns};
}

static runs columns_of(const ef_matrix *matrix, const ef_region *region) {
    return (runs){ef_corner(matrix, region), matrix->column_stride * ef_element_size(matrix->dtype),
                  region->columns, region->rows};
}

EF_INLINE void read_rows(runs from, ef_dtype dtype, ef_floats to) {
    const int64_t size = ef_element_size(dtype);
    if (from.stride == from.length * size && to.stride == from.length)
        from = (runs){from.data, 0, 1, from.lines * from.length}; /* no gaps on either side */
    for (int64_t i = 0; i < from.lines; i++) {
        const char *source = from.data + i * from.stride;
        ef_real *row = ef_row_of(to, i);
        int64_t j = 0;
        for (; j + EF_LANES <= from.length; j += EF_LANES)
            ef_store(row + j, ef_read(source + j * size, dtype, EF_LANES));
        if (j < from.length)
            ef_store(row + j, ef_load_part(source + j * size, dtype, (int)(from.length - j)));
    }
}

EF_INLINE void write_rows(runs to, ef_dtype dtype, ef_floats from) {
    const int64_t size = ef_element_size(dtype);
    for (int64_t i = 0; i < to.lines; i++) {
        char *target = to.data + i * to.stride;
        const ef_real *row = ef_row_of(from, i);
        int64_t j = 0;
        for (; j + EF_LANES <= to.length; j += EF_LANES)
            ef_write(target + j * size, dtype, EF_LANES, ef_load(row + j));
        if (j < to.length)
            ef_store_part(target + j * size, dtype, (int)(to.length - j), ef_load(row + j));
    }
}

/* At most EF_LANES runs of at most EF_LANES elements become the columns of a block. */
EF_INLINE void read_square(runs from, ef_dtype dtype, ef_floats to) {
    ef_vector square[EF_LANES];
    EF_UNROLL for (int i = 0; i < EF_LANES; i++) {
        square[i] =
            i < from.lines ? ef_read(from.data + i * from.stride, dtype, from.length) : ef_zero();
    }

    ef_transpose_square(square);
    EF_UNROLL for (int i = 0; i < EF_LANES; i++) {
        if (i < from.length) ef_store(ef_row_of(to, i), square[i]);
    }
}

EF_INLINE void read_columns(runs from, ef_dtype dtype, ef_floats to) {
    for (int64_t j = 0; j < from.lines; j += EF_LANES)
        for (int64_t i = 0; i < from.length; i += EF_LANES) {
            char *corner = from.data + j * from.stride + i * ef_element_size(dtype);
            const runs rest = {corner, from.stride, from.lines - j, from.length - i};
            if (rest.lines < EF_LANES || rest.length < EF_LANES) {
                read_square(rest, dtype, ef_block_at(to, i, j));
                continue;
            }
            /* These are more streams than the first-level prefetcher follows. */
            EF_UNROLL for (int k = 0; k < EF_LANES; k++)
                ef_prefetch((uintptr_t)(corner + k * from.stride) + 3 * (uintptr_t)EF_CACHE_LINE);
            read_square((runs){corner, from.stride, EF_LANES, EF_LANES}, dtype,
                        ef_block_at(to, i, j));
        }
}

EF_INLINE void write_columns(runs to, ef_dtype dtype, ef_floats from) {
    for (int64_t j = 0; j < to.lines; j += EF_LANES)
        for (int64_t i = 0; i < to.length; i += EF_LANES) {
            ef_vector square[EF_LANES];
            EF_UNROLL for (int k = 0; k < EF_LANES; k++) {
                square[k] = i + k < to.length ? ef_load(ef_row_of(from, i + k) + j) : ef_zero();
            }
            ef_transpose_square(square);
            char *corner = to.data + j * to.stride + i * ef_element_size(dtype);
            for (int64_t k = 0; k < ef_min(EF_LANES, to.lines - j); k++)
                ef_write(corner + k * to.stride, dtype, to.length - i, square[k]);
        }
}

/* A few short runs with no gaps between them would leave most of a square empty. They are woven:
 * each vector of the one side is shuffled together from `length` vectors of the other. */
static bool is_woven(runs side, ef_dtype dtype) {
    return side.length <= EF_LANES / 2 && side.lines >= EF_LANES &&
           side.stride == side.length * ef_element_size(dtype);
}

/* From this power of two on, numbers are whole, and their lowest bits count up. */
#define WHOLE (1 / EF_REAL_EPSILON)

EF_INLINE ef_bits as_indices(ef_vector numbers) { return (ef_bits)(numbers + WHOLE); }

/* These two do the first whole vectors of lines, and return the rest. */
EF_INLINE runs read_woven(runs from, ef_dtype dtype, ef_floats to) {
    const int64_t whole = from.lines & -EF_LANES, vector_bytes = EF_LANES * ef_element_size(dtype);
    for (int64_t i = 0; i < from.length; i++) {
        const ef_vector sources = ef_lane_numbers() * (ef_real)from.length + (ef_real)i;
        const ef_bits indices = as_indices(sources);
        for (int64_t j = 0; j < whole; j += EF_LANES) {
            const char *source = from.data + j * from.stride;
            ef_vector row = ef_shuffle(ef_read(source, dtype, EF_LANES), indices),
                      start = ef_zero();
            for (int64_t k = 1; k < from.length; k++) {
                start += (ef_real)EF_LANES;
                row = ef_choose(
                    ef_less(sources, start), row,
                    ef_shuffle(ef_read(source + k * vector_bytes, dtype, EF_LANES), indices));
            }
            ef_store(ef_row_of(to, i) + j, row);
        }
    }
    return (runs){from.data + whole * from.stride, from.stride, from.lines - whole, from.length};
}

EF_INLINE runs write_woven(runs to, ef_dtype dtype, ef_floats from) {
    const int64_t whole = to.lines & -EF_LANES, vector_bytes = EF_LANES * ef_element_size(dtype);
    const ef_real length = (ef_real)to.length;
    for (int64_t k = 0; k < to.length; k++) {
        /* Element e comes from column e / length and row e % length. */
        const ef_vector elements = ef_lane_numbers() + (ef_real)(k * EF_LANES);
        const ef_bits indices =
            as_indices(ef_greater((elements + 0.5F) / length - 0.5F, ef_zero()));
        const ef_vector rows = elements - ((ef_vector)indices - WHOLE) * length;
        for (int64_t j = 0; j < whole; j += EF_LANES) {
            ef_vector woven = ef_shuffle(ef_load(from.data + j), indices), row = ef_zero();
            for (int64_t i = 1; i < to.length; i++) {
                row += 1;
                woven = ef_choose(ef_less(rows, row), woven,
                                  ef_shuffle(ef_load(ef_row_of(from, i) + j), indices));
            }
            ef_write(to.data + j * to.stride + k * vector_bytes, dtype, EF_LANES, woven);
        }
    }
    return (runs){to.data + whole * to.stride, to.stride, to.lines - whole, to.length};
}

/* Rows that each repeat one element, or zeros. */
static void read_constant_rows(const ef_matrix *matrix, const ef_region *region, ef_floats to) {
    for (int64_t i = 0; i < region->rows; i++) {
        const ef_vector value =
            ef_splat(ef_present(*matrix)
                         ? ef_get(ef_corner(matrix, region), matrix->dtype, i * matrix->row_stride)
                         : 0);
        for (int64_t j = 0; j < region->columns; j += EF_LANES)
            ef_store(ef_row_of(to, i) + j, ef_keep_up_to(value, region->columns - j, 0));
    }
}

EF_INLINE void read_as(ef_dtype dtype, const ef_matrix *matrix, const ef_region *region,
                       ef_floats block) {
    if (matrix->column_stride == 1) {
        read_rows(rows_of(matrix, region), dtype, block);
    } else if (matrix->row_stride == 1 && region->rows > 1) {
        runs from = columns_of(matrix, region);
        if (is_woven(from, dtype)) from = read_woven(from, dtype, block);
        read_columns(from, dtype, ef_block_at(block, 0, region->columns - from.lines));
    } else {
        const runs from = rows_of(matrix, region);
        for (int64_t i = 0; i < from.lines; i++) {
            ef_real *row = ef_row_of(block, i);
            ef_store(row + ef_padded(from.length) - EF_LANES, ef_zero());
            for (int64_t j = 0; j < from.length; j++)
                row[j] = ef_get(from.data + i * from.stride, dtype, j * matrix->column_stride);
        }
    }
}

EF_INLINE void write_as(ef_dtype dtype, const ef_matrix *matrix, const ef_region *region,
                        ef_floats block) {
    if (matrix->column_stride == 1) {
        write_rows(rows_of(matrix, region), dtype, block);
    } else if (matrix->row_stride == 1 && region->rows > 1) {
        runs to = columns_of(matrix, region);
        if (is_woven(to, dtype)) to = write_woven(to, dtype, block);
        write_columns(to, dtype, ef_block_at(block, 0, region->columns - to.lines));
    } else {
        const runs to = rows_of(matrix, region);
        for (int64_t i = 0; i < to.lines; i++)
            for (int64_t j = 0; j < to.length; j++)
                ef_put(to.data + i * to.stride, dtype, j * matrix->column_stride,
                       ef_row_of(block, i)[j]);
    }
}

void ef_read_block(const ef_matrix *matrix, const ef_region *region, ef_floats block) {
    if (!ef_present(*matrix) || matrix->column_stride == 0)
        read_constant_rows(matrix, region, block);
    else
        EF_WITH_DTYPE(read_as, matrix->dtype, matrix, region, block);
}

void ef_write_block(const ef_matrix *matrix, const ef_region *region, ef_floats block) {
    EF_WITH_DTYPE(write_as, matrix->dtype, matrix, region, block);
}
