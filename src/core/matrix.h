/* Strided batches of matrices, the operands of every backend primitive. Shared with device code. */
#ifndef EF_CORE_MATRIX_H
#define EF_CORE_MATRIX_H

#include "core/dtype.h"

/* Far beyond any memory, and small enough that sums of a few byte counts cannot overflow. */
#define EF_MAX_BYTES (INT64_C(1) << 60)

/* Strides of 0 take no memory, so nothing else bounds how often they repeat an element, and with
 * that the time of a call. The gradient of a sum of the largest tensor that a GPU holds stays below
 * this.
 */
#define EF_MAX_REPEATS (INT64_C(1) << 38)

static inline int64_t ef_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t ef_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ef_divide_up(int64_t a, int64_t b) { return a / b + (a % b != 0); }
static inline int64_t ef_round_up(int64_t a, int64_t b) { return ef_divide_up(a, b) * b; }

/* a * b for non-negative sizes, stopping at INT64_MAX so that an absurd request fails cleanly. */
static inline int64_t ef_times(int64_t a, int64_t b) {
    int64_t product;
    return __builtin_mul_overflow(a, b, &product) ? INT64_MAX : product;
}

typedef struct ef_extents {
    int64_t batch, rows, columns;
} ef_extents;

static inline bool ef_has_none(ef_extents all) { return !all.batch || !all.rows || !all.columns; }

/* A [batch, rows, columns] view whose extents are its problem's. Strides are in elements, may be 0
 * or negative for inputs, and mean nothing on an axis of extent 1. */
typedef struct ef_matrix {
    char *data;
    int64_t batch_stride, row_stride, column_stride;
    ef_dtype dtype; /* 0: this operand is absent */
} ef_matrix;

/* In elements. */
EF_SHARED_FUNCTION int64_t ef_offset_in(const ef_matrix *matrix, int64_t batch, int64_t row,
                                        int64_t column) {
    return batch * matrix->batch_stride + row * matrix->row_stride + column * matrix->column_stride;
}

static inline bool ef_present(ef_matrix matrix) { return matrix.dtype != 0; }

/* The view that starts at the given element. An absent operand stays absent. */
static inline ef_matrix ef_matrix_at(ef_matrix matrix, int64_t batch, int64_t row, int64_t column) {
    const int64_t offset = ef_offset_in(&matrix, batch, row, column);
    if (ef_present(matrix)) matrix.data += offset * ef_element_size(matrix.dtype);
    return matrix;
}

static inline ef_matrix ef_transposed(ef_matrix matrix) {
    const int64_t row_stride = matrix.row_stride;
    matrix.row_stride = matrix.column_stride;
    matrix.column_stride = row_stride;
    return matrix;
}

#endif
