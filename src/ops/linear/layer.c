#include "ops/linear/layer.h"

_Static_assert((int)EF_BACKWARD_SLOTS <= (int)EF_MAX_VIEWS, "the space needs a view for each slot");

void ef_start_gemm(const ef_pass *pass, ef_gemm *gemm) {
    gemm->extents = pass->block.extents;
    gemm->k = pass->space->extents[EF_AXIS_K];
    gemm->a = ef_part(&pass->block, EF_X);
    gemm->b = ef_part(&pass->block, EF_WEIGHT);
    gemm->epilogue.scale = pass->scale;
    gemm->epilogue.op_count = 0;
    gemm->fusion = EF_FUSE_ELEMENTWISE;
    gemm->live_rows = gemm->live_k = NULL;
    gemm->a_sums = NULL;
    gemm->term_count = gemm->piece_count = 0;
    gemm->a_sum_weights = gemm->second_b = (ef_matrix){0};
}

static void plan_forward(ef_call *call, const void *problem) {
    ef_pass pass = *(const ef_pass *)problem;
    for (pass.block = ef_whole_block(pass.space); pass.block.valid;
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
    const ef_pass pass = {call, layer, &space,
                          .scale = ef_read_number(call, "scale", layer->scale, 1)};
    if (!ef_bind(call, operands, slots, &space)) return call->status;
    if (space.arithmetic == EF_F64) ef_check_unmixed_f64(call, operands, slots);
    for (size_t i = 0; layer->derive && i < sizeof same_shapes / sizeof same_shapes[0]; i++)
        ef_check_same_shape(call, &operands[same_shapes[i][0]], &operands[same_shapes[i][1]]);
    ef_fold(&space, !layer->normalizes);
    const bool reads_lse = layer->derive ? layer->recomputes : !layer->normalizes;
    return reads_lse ? ef_run_with_lse(call, plan, &pass, &space, EF_LSE)
                     : ef_run(call, plan, &pass);
}
