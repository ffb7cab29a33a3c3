/* Host-side helpers for the canonical problems. */
#ifndef EF_CORE_MATRIX_H
#define EF_CORE_MATRIX_H

#include "backend/problem.h"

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
    int64_t gemm;
    return __builtin_mul_overflow(a, b, &gemm) ? INT64_MAX : gemm;
}

/* Bytes in an element of a valid dtype; 0 for an absent operand. */
static inline int64_t ef_element_size(ef_dtype dtype) {
    static const int8_t sizes[] = {
        [EF_F32] = 4,  [EF_BF16] = 2, [EF_F16] = 2, [EF_F64] = 8,
        [EF_BOOL] = 1, [EF_I32] = 4,  [EF_I64] = 8,
    };
    return sizes[dtype];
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

/* Appends a step, unless its operand is absent. */
static inline void ef_add_op(ef_epilogue *epilogue, ef_epilogue_op_kind kind, ef_matrix operand) {
    if (ef_present(operand))
        epilogue->ops[epilogue->op_count++] = (ef_epilogue_op){.operand = operand, .kind = kind};
}

/* Appends an EF_OP_ACTIVATE or an EF_OP_SLOPE, unless the activation is the identity. */
static inline void ef_add_activation(ef_epilogue *epilogue, ef_epilogue_op_kind kind,
                                     ef_activation activation, ef_matrix operand) {
    if (activation != EF_IDENTITY)
        epilogue->ops[epilogue->op_count++] = (ef_epilogue_op){operand, kind, activation};
}

/* Moves every operand of the epilogue to the given element. */
static inline void ef_shift_epilogue(ef_epilogue *epilogue, int64_t batch, int64_t row,
                                     int64_t column) {
    epilogue->y = ef_matrix_at(epilogue->y, batch, row, column);
    for (int i = 0; i < epilogue->op_count; i++)
        epilogue->ops[i].operand = ef_matrix_at(epilogue->ops[i].operand, batch, row, column);
}

/* The whole rows of a product from (batch, row) on: as many as `extents` says, or as are left. */
static inline ef_gemm ef_gemm_rows(const ef_gemm *gemm, int64_t batch, int64_t row,
                                   ef_extents extents) {
    ef_gemm part = *gemm;
    part.extents.batch = ef_min(extents.batch, gemm->extents.batch - batch);
    part.extents.rows = ef_min(extents.rows, gemm->extents.rows - row);
    part.a = ef_matrix_at(part.a, batch, row, 0);
    part.b = ef_matrix_at(part.b, batch, 0, 0);
    ef_shift_epilogue(&part.epilogue, batch, row, 0);
    ef_normalization *statistics = &part.normalization;
    statistics->lse = ef_matrix_at(statistics->lse, batch, row, 0);
    statistics->lse_remainder = ef_matrix_at(statistics->lse_remainder, batch, row, 0);
    return part;
}

#endif
