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
        float *row = ef_row_of(to, i);
        int64_t j = 0;
        for (; j + EF_LANES <= from.length; j += EF_LANES)
            ef_store(row + j, EF_F32, ef_load(source + j * size, dtype));
        if (j < from.length)
            ef_store(row + j, EF_F32,
                     ef_load_part(source + j * size, dtype, (int)(from.length - j)));
    }
}

EF_INLINE void write_rows(runs to, ef_dtype dtype, ef_floats from) {
    const int64_t size = ef_element_size(dtype);
    for (int64_t i = 0; i < to.lines; i++) {
        char *target = to.data + i * to.stride;
        const float *row = ef_row_of(from, i);
        int64_t j = 0;
        for (; j + EF_LANES <= to.length; j += EF_LANES)
            ef_store(target + j * size, dtype, ef_load(row + j, EF_F32));
        if (j < to.length)
            ef_store_part(target + j * size, dtype, (int)(to.length - j), ef_load(row + j, EF_F32));
    }
}

/* At most EF_LANES runs of at most EF_LANES elements become the columns of a block. */
EF_INLINE void read_square(runs from, ef_dtype dtype, ef_floats to) {
    ef_vector square[EF_LANES];
    EF_UNROLL for (int i = 0; i < EF_LANES; i++) {
        square[i] = i < from.lines ? ef_load_up_to(from.data + i * from.stride, dtype, from.length)
                                   : ef_zero();
    }

    ef_transpose_square(square);
    EF_UNROLL for (int i = 0; i < EF_LANES; i++) {
        if (i < from.length) ef_store(ef_row_of(to, i), EF_F32, square[i]);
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
                square[k] =
                    i + k < to.length ? ef_load(ef_row_of(from, i + k) + j, EF_F32) : ef_zero();
            }
            ef_transpose_square(square);
            char *corner = to.data + j * to.stride + i * ef_element_size(dtype);
            for (int64_t k = 0; k < ef_min(EF_LANES, to.lines - j); k++)
                ef_store_up_to(corner + k * to.stride, dtype, to.length - i, square[k]);
        }
}

/* A few short runs with no gaps between them would leave most of a square empty. They are woven:
 * each vector of the one side is shuffled together from `length` vectors of the other. */
static bool is_woven(runs side, ef_dtype dtype) {
    return side.length <= EF_LANES / 2 && side.lines >= EF_LANES &&
           side.stride == side.length * ef_element_size(dtype);
}

EF_INLINE ef_vector lane_numbers(void) {
    static const float numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return ef_load(numbers, EF_F32);
}

/* For small whole numbers: the lowest bits of the result are theirs. */
EF_INLINE ef_bits as_indices(ef_vector numbers) { return (ef_bits)(numbers + 0x1p23F); }

/* These two do the first whole vectors of lines, and return the rest. */
EF_INLINE runs read_woven(runs from, ef_dtype dtype, ef_floats to) {
    const int64_t whole = from.lines & -EF_LANES, vector_bytes = EF_LANES * ef_element_size(dtype);
    for (int64_t i = 0; i < from.length; i++) {
        const ef_vector sources = lane_numbers() * (float)from.length + (float)i;
        const ef_bits indices = as_indices(sources);
        for (int64_t j = 0; j < whole; j += EF_LANES) {
            const char *source = from.data + j * from.stride;
            ef_vector row = ef_shuffle(ef_load(source, dtype), indices), start = ef_zero();
            for (int64_t k = 1; k < from.length; k++) {
                start += (float)EF_LANES;
                row = ef_choose(ef_less(sources, start), row,
                                ef_shuffle(ef_load(source + k * vector_bytes, dtype), indices));
            }
            ef_store(ef_row_of(to, i) + j, EF_F32, row);
        }
    }
    return (runs){from.data + whole * from.stride, from.stride, from.lines - whole, from.length};
}

EF_INLINE runs write_woven(runs to, ef_dtype dtype, ef_floats from) {
    const int64_t whole = to.lines & -EF_LANES, vector_bytes = EF_LANES * ef_element_size(dtype);
    const float length = (float)to.length;
    for (int64_t k = 0; k < to.length; k++) {
        /* Element e comes from column e / length and row e % length. */
        const ef_vector elements = lane_numbers() + (float)(k * EF_LANES);
        const ef_bits indices =
            as_indices(ef_greater((elements + 0.5F) / length - 0.5F, ef_zero()));
        const ef_vector rows = elements - ((ef_vector)indices - 0x1p23F) * length;
        for (int64_t j = 0; j < whole; j += EF_LANES) {
            ef_vector woven = ef_shuffle(ef_load(from.data + j, EF_F32), indices), row = ef_zero();
            for (int64_t i = 1; i < to.length; i++) {
                row += 1;
                woven = ef_choose(ef_less(rows, row), woven,
                                  ef_shuffle(ef_load(ef_row_of(from, i) + j, EF_F32), indices));
            }
            ef_store(to.data + j * to.stride + k * vector_bytes, dtype, woven);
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
            ef_store(ef_row_of(to, i) + j, EF_F32, ef_keep_up_to(value, region->columns - j, 0));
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
            float *row = ef_row_of(block, i);
            ef_store(row + ef_padded(from.length) - EF_LANES, EF_F32, ef_zero());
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
    else if (matrix->dtype == EF_F32)
        read_as(EF_F32, matrix, region, block);
    else if (matrix->dtype == EF_BF16)
        read_as(EF_BF16, matrix, region, block);
    else
        read_as(EF_F16, matrix, region, block);
}

void ef_write_block(const ef_matrix *matrix, const ef_region *region, ef_floats block) {
    if (matrix->dtype == EF_F32)
        write_as(EF_F32, matrix, region, block);
    else if (matrix->dtype == EF_BF16)
        write_as(EF_BF16, matrix, region, block);
    else
        write_as(EF_F16, matrix, region, block);
}
