#include "ops/linear/layer.h"

#include <string.h>

_Static_assert((int)EF_BACKWARD_SLOTS <= (int)EF_MAX_VIEWS, "the space needs a view for each slot");

ef_product ef_start_adapter(ef_pass *pass, ef_matrix x, bool needs_term) {
    const ef_projections *adapter = pass->layer->adapter;
    const int64_t rows = ef_flat_extents(pass->layer->operands[EF_X].tensor).rows;
    const ef_product product = {
        pass->call,
        adapter,
        rows,
        x.dtype,
        .scale = pass->scale,
        .t = ef_take_matrix(pass->call, (ef_extents){1, rows, adapter->rank}, x.dtype)};
    if (needs_term) pass->term = ef_adapt(&product, x);
    return product;
}

ef_matrix ef_rows_in(const ef_pass *pass, ef_matrix flat) {
    const ef_matrix index = ef_part(&pass->block, EF_ROW_INDEX);
    flat = ef_matrix_at(flat, 0, index.data - ef_stand_in(0), 0);
    flat.row_stride *= ef_max(index.row_stride, 1);
    return flat;
}

/* A view of bytes, so that it follows the rows through folding. */
static void index_rows(ef_space *space) {
    ef_view *index = &space->views[EF_ROW_INDEX];
    *index = (ef_view){ef_stand_in(0), EF_BOOL, .form = EF_FORM_MK};
    for (int64_t axis = EF_AXIS_ROWS, rows = 1; axis < space->rank; rows *= space->extents[axis++])
        if (space->extents[axis] > 1) index->strides[axis] = rows;
}

void ef_start_gemm(const ef_pass *pass, ef_gemm *gemm) {
    gemm->extents = pass->block.extents;
    gemm->k = pass->space->extents[EF_AXIS_K];
    gemm->a = ef_part(&pass->block, EF_X);
    gemm->b = ef_part(&pass->block, EF_WEIGHT);
    gemm->epilogue.scale = pass->scale;
    gemm->epilogue.op_count = 0;
    /* All that is optional comes last. The unused ops before it take longer to clear than a tiny
     * call can spare. */
    memset((char *)gemm + offsetof(ef_gemm, fusion), 0, sizeof *gemm - offsetof(ef_gemm, fusion));
    gemm->fusion = EF_FUSE_ELEMENTWISE;
    if (!pass->layer->adapter) return;
    *pass->block_term =
        (ef_gemm_term){pass->term.k, ef_rows_in(pass, pass->term.a), .b = pass->term.b};
    gemm->terms = pass->block_term;
    gemm->term_count = 1;
}

static void plan_forward(ef_call *call, const void *problem) {
    ef_pass pass = *(const ef_pass *)problem;
    ef_extents step = ef_space_extents(pass.space);
    if (pass.layer->adapter) {
        if (ef_has_no_elements(pass.space)) return;
        ef_start_adapter(&pass, ef_flat_input(call, pass.layer->operands[EF_X].tensor), true);
        step.batch = 1;
    }
    for (pass.block = ef_first_block(pass.space, step); pass.block.valid;
         ef_next_block(call, &pass.block)) {
        ef_gemm gemm;
        ef_start_gemm(&pass, &gemm);
        pass.layer->describe(&pass, &gemm);
        gemm.epilogue.y = ef_part(&pass.block, EF_Y);
        ef_run_gemm(call, &gemm);
    }
}

ef_status ef_run_forward(ef_call *call, const ef_layer *layer) {
    return ef_run_layer(call, layer, EF_FORWARD_SLOTS, plan_forward);
}

ef_status ef_run_layer(ef_call *call, const ef_layer *layer, int slots, ef_plan *plan) {
    static const int same_shapes[][2] = {
        {EF_X, EF_DX},   {EF_WEIGHT, EF_DWEIGHT},    {EF_BIAS, EF_DBIAS},         {EF_D0, EF_DD0},
        {EF_D1, EF_DD1}, {EF_X, EF_X_PREACTIVATION}, {EF_DX, EF_X_PREACTIVATION}, {EF_LSE, EF_DLSE},
    };
    const ef_operand *operands = layer->operands;
    ef_space space;
    ef_gemm_term block_term;
    const ef_pass pass = {call, layer, &space,
                          .scale = ef_read_number(call, "scale", layer->scale, 1),
                          .block_term = &block_term};
    if (!ef_bind(call, operands, slots, &space)) return call->status;
    if (space.arithmetic == EF_F64) ef_check_unmixed_f64(call, operands, slots);
    for (size_t i = 0; layer->derive && i < sizeof same_shapes / sizeof same_shapes[0]; i++)
        ef_check_same_shape(call, &operands[same_shapes[i][0]], &operands[same_shapes[i][1]]);
    if (layer->adapter) index_rows(&space);
    ef_fold(&space, !layer->normalizes);
    const bool reads_lse = layer->derive ? layer->recomputes : !layer->normalizes;
    return reads_lse ? ef_run_with_lse(call, plan, &pass, &space, EF_LSE)
                     : ef_run(call, plan, &pass);
}
