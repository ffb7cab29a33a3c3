#include "ops/gemm.h"

#include "core/tensor.h"

enum { OPERAND_ALIGNMENT = 16 };

static bool is_aligned_stride(int64_t stride, int64_t size) {
    return stride >= 0 && stride * size % OPERAND_ALIGNMENT == 0 &&
           stride * size < INT64_C(1) << 36;
}

/* Whether it is row-major and aligned, once its axes of extent 1 have strides that say so. */
static bool describe_as_row_major(ef_matrix *operand, int64_t rows, int64_t columns) {
    const int64_t size = ef_element_size(operand->dtype);
    const int64_t stride =
        rows > 1 ? operand->row_stride : ef_round_up(columns, OPERAND_ALIGNMENT / size);
    if (columns > 1 && operand->column_stride != 1) return false;
    if (stride < columns || !is_aligned_stride(stride, size)) return false;
    operand->row_stride = stride;
    operand->column_stride = 1;
    return true;
}

static bool describe_as_aligned(ef_matrix *operand, ef_extents extents) {
    if (extents.batch == 1) operand->batch_stride = 0;
    if (!is_aligned_stride(operand->batch_stride, ef_element_size(operand->dtype))) return false;
    if (describe_as_row_major(operand, extents.rows, extents.columns)) return true;
    ef_matrix transposed = ef_transposed(*operand);
    if (!describe_as_row_major(&transposed, extents.columns, extents.rows)) return false;
    *operand = ef_transposed(transposed);
    return true;
}

bool ef_has_usable_strides(const ef_call *call, ef_matrix operand, ef_extents extents) {
    return !call->backend->needs_aligned_operands || describe_as_aligned(&operand, extents);
}

bool ef_is_usable(const ef_call *call, ef_matrix *operand, ef_extents extents, ef_dtype dtype) {
    const ef_backend *backend = call->backend;
    if (backend->multiplies_narrow && operand->dtype != dtype) return false;
    return !backend->needs_aligned_operands || ((uintptr_t)operand->data % OPERAND_ALIGNMENT == 0 &&
                                                describe_as_aligned(operand, extents));
}

static ef_extents transposed_extents(ef_extents extents) {
    return (ef_extents){extents.batch, extents.columns, extents.rows};
}

bool ef_is_column_major(ef_matrix matrix, ef_extents extents) {
    return extents.rows > 1 && ef_magnitude(matrix.row_stride) == 1 &&
           (extents.columns == 1 || ef_magnitude(matrix.column_stride) != 1);
}

ef_matrix ef_usable_operand(ef_call *call, ef_matrix operand, ef_extents extents, ef_dtype dtype) {
    if (ef_is_usable(call, &operand, extents, dtype)) return operand;

    /* The copy keeps the operand's major axis, and holds a broadcast batch only once. */
    if (operand.batch_stride == 0) extents.batch = 1;
    if (ef_is_column_major(operand, extents))
        operand = ef_transposed(
            ef_copy_of(call, ef_transposed(operand), transposed_extents(extents), dtype));
    else
        operand = ef_copy_of(call, operand, extents, dtype);
    if (extents.batch == 1) operand.batch_stride = 0;
    return operand;
}

/* The general path for one block: a plain GEMM into `scratch`, then a pass over that for the
 * ops, and one for the normalisation or the sampling. */
static void compose_block(ef_call *call, const ef_gemm *block, ef_matrix scratch) {
    ef_map rest = {.extents = block->extents, .epilogue = block->epilogue};
    rest.epilogue.scale = 1;
    if (block->k > 0 && block->extents.columns > 0) {
        const ef_epilogue scaled = {.scale = block->epilogue.scale, .y = scratch};
        call->backend->gemm(
            call, &(ef_gemm){block->extents, block->k, block->a, block->b, .epilogue = scaled});
        rest.source = scratch;
    }
    if (block->fusion == EF_FUSE_ELEMENTWISE) {
        call->backend->map(call, &rest);
        return;
    }

    rest.epilogue.y = scratch;
    if (block->extents.columns > 0 && (rest.epilogue.op_count > 0 || !ef_present(rest.source)))
        call->backend->map(call, &rest);
    if (block->fusion == EF_FUSE_SAMPLING) {
        call->backend->contest(call, &(ef_contest){block->extents, scratch, block->sampling});
        return;
    }
    call->backend->softmax(call, &(ef_softmax_problem){.extents = block->extents,
                                                       .x = scratch,
                                                       .y = block->epilogue.y,
                                                       .normalization = block->normalization,
                                                       .scoring.scale = 1});
}

static void compose(ef_call *call, const ef_gemm *gemm) {
    call->general = true;
    const ef_extents whole = gemm->extents;
    const ef_dtype dtype = ef_arithmetic_of(gemm);
    const ef_extents step = ef_fitting_block(whole, ef_element_size(dtype), call->block_bytes);
    const ef_matrix scratch = ef_take_matrix(call, step, dtype);
    for (int64_t batch = 0; batch < whole.batch;
         batch = ef_next_start(call, batch, step.batch, whole.batch, EF_ALIGNMENT_PERIOD))
        for (int64_t row = 0; row < whole.rows;
             row = ef_next_start(call, row, step.rows, whole.rows, EF_ALIGNMENT_PERIOD)) {
            const ef_gemm block = ef_gemm_rows(gemm, batch, row, step);
            compose_block(call, &block, scratch);
        }
}

/* Whether the backend did it. Either way the operands are now usable. */
static bool try_fused(ef_call *call, ef_gemm *gemm) {
    const ef_extents extents = gemm->extents;
    const int64_t k = gemm->k;
    if (k == 0 || extents.columns == 0) return false;
    const ef_dtype dtype = gemm->a.dtype == gemm->b.dtype ? gemm->a.dtype : EF_F32;
    gemm->a = ef_usable_operand(call, gemm->a, (ef_extents){extents.batch, extents.rows, k}, dtype);
    gemm->b =
        ef_usable_operand(call, gemm->b, (ef_extents){extents.batch, extents.columns, k}, dtype);
    return call->backend->gemm(call, gemm);
}

static void multiply_alone(ef_call *call, ef_gemm *gemm) {
    if (gemm->extents.columns == 0 && gemm->fusion != EF_FUSE_SOFTMAX) return;
    /* So no kernel needs a second form for column-major outputs. */
    if (gemm->fusion == EF_FUSE_ELEMENTWISE && ef_is_column_major(gemm->epilogue.y, gemm->extents))
        ef_transpose_gemm(gemm);
    if (!try_fused(call, gemm)) compose(call, gemm);
}

static void sum_alone(ef_call *call, const ef_gemm *gemm) {
    const ef_extents terms = {gemm->extents.batch, gemm->k, gemm->extents.rows},
                     sums = {terms.batch, 1, terms.columns};
    if (ef_present(gemm->a_sum_weights))
        multiply_alone(call, &(ef_gemm){sums, gemm->k, gemm->a_sum_weights, gemm->a, *gemm->a_sums,
                                        .live_k = gemm->live_k});
    else
        ef_reduce(call, terms, sums, ef_transposed(gemm->a), *gemm->a_sums);
}

void ef_run_single_gemm(ef_call *call, ef_gemm *gemm) {
    const int64_t used = call->used;
    if (!gemm->a_sums) {
        multiply_alone(call, gemm);
    } else if (ef_is_column_major(gemm->epilogue.y, gemm->extents) || !try_fused(call, gemm)) {
        sum_alone(call, gemm);
        gemm->a_sums = NULL;
        multiply_alone(call, gemm);
    }
    call->used = used;
}
