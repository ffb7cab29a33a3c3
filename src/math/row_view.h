/* The base of the row kernels that are written once for every backend. LANES lanes share each row:
 * one thread on the CPU, and a warp on CUDA, where this text is the body of a class template. So
 * these headers include only macros and each other, and their includer first defines:
 *
 *   EF_ROW_FUNCTION               what every function here is declared with
 *   real                          float or double, at least as wide as the arithmetic
 *   LANES, lane()                 their number, and this one's index
 *   sum_over_lanes(x)             every lane gets the result; it is also a memory barrier for them
 *   maximum_over_lanes(x)         likewise; NaN if any x is
 *   maximum_or_nan(a, b)          the same for two numbers
 *   get, put(data, dtype, index)  floating elements
 *   settled(arithmetic, x)        x rounded to that dtype, and never fused with what follows
 *   exp_in(arithmetic, x)         exp(x), exactly 0 below that dtype's normal range */
#ifndef EF_MATH_ROW_VIEW_H
#define EF_MATH_ROW_VIEW_H

#include "math/lse.h"

/* A row of a tensor. */
typedef struct row_place {
    int64_t batch, head, row;
} row_place;

EF_ROW_FUNCTION row_place place_of_row(int64_t index, int64_t heads, int64_t height) {
    const row_place place = {index / height / heads, index / height % heads, index % height};
    return place;
}

/* Elements `stride` apart, from element `start` of `data` on. */
typedef struct row_view {
    char *data;
    int64_t start, stride;
    ef_dtype dtype;
} row_view;

EF_ROW_FUNCTION row_view tensor_row(const ef_heads *tensor, row_place place) {
    const row_view row = {tensor->data, ef_row_offset(tensor, place.batch, place.head, place.row),
                          tensor->column_stride, tensor->dtype};
    return row;
}

/* An absent operand reads as 0, and ignores what is written. */
EF_ROW_FUNCTION real read_at(row_view row, int64_t column) {
    return row.dtype ? get(row.data, row.dtype, row.start + column * row.stride) : 0;
}

EF_ROW_FUNCTION void write_at(row_view row, int64_t column, real value) {
    if (row.dtype) put(row.data, row.dtype, row.start + column * row.stride, value);
}

EF_ROW_FUNCTION void update_at(row_view row, int64_t column, bool add, real value) {
    write_at(row, column, add ? read_at(row, column) + value : value);
}

EF_ROW_FUNCTION real dot_rows(row_view a, row_view b, int64_t columns) {
    real sum = 0;
    for (int64_t j = lane(); j < columns; j += LANES) sum += read_at(a, j) * read_at(b, j);
    return sum_over_lanes(sum);
}

/* The lse of a row whose exponentials add up to exp(maximum) * total. */
EF_ROW_FUNCTION void write_lse(ef_dtype arithmetic, row_view lse, row_view remainder, real maximum,
                               real total) {
    if (lane() != 0) return;
    const bool finite = isfinite(maximum);
    const real logarithm = finite ? log(total) : 0;
    const real rounded = settled(arithmetic, maximum + logarithm);
    write_at(lse, 0, rounded);
    write_at(remainder, 0, finite ? EF_LSE_REMAINDER(maximum, logarithm, rounded) : 0);
}

#endif
