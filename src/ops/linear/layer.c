#include "ops/linear/layer.h"

#include "ops/bare_lse.h"

_Static_assert((int)EF_BACKWARD_SLOTS <= (int)EF_MAX_VIEWS, "the space needs a view for each slot");

void ef_layer_inputs(ef_operand *operands, const ef_tensor *x, const ef_tensor *weight,
                     const ef_tensor *bias, uint32_t flags) {
    flags |= EF_DEFINES | EF_BATCH_BROADCASTS;
    operands[EF_X] = (ef_operand){"x", x, EF_FORM_MK, flags};
    operands[EF_WEIGHT] = (ef_operand){"weight", weight, EF_FORM_NK, flags};
    operands[EF_BIAS] = (ef_operand){"bias", bias, EF_FORM_MN, EF_BROADCASTS};
}

bool ef_bind_layer(ef_call *call, ef_layer *layer, const ef_operand *operands, int count,
                   ef_number scale) {
    return ef_read_number(call, "scale", scale, 1, &layer->scale) &&
           ef_bind(call, operands, count, &layer->space) &&
           (layer->space.arithmetic != EF_F64 || ef_check_unmixed_f64(call, operands, count));
}

void ef_start_gemm(const ef_layer *layer, const ef_block *block, ef_gemm *gemm) {
    gemm->extents = block->extents;
    gemm->k = layer->space.extents[EF_AXIS_K];
    gemm->a = ef_part(block, EF_X);
    gemm->b = ef_part(block, EF_WEIGHT);
    gemm->epilogue.scale = layer->scale;
    gemm->epilogue.op_count = 0;
    gemm->fusion = EF_FUSE_ELEMENTWISE;
    gemm->live_rows = gemm->live_k = NULL;
    gemm->a_sums = NULL;
    gemm->a_sum_weights = gemm->second_b = (ef_matrix){0};
}

void ef_start_logits(const ef_layer *layer, const ef_block *block, ef_gemm *gemm) {
    ef_start_gemm(layer, block, gemm);
    ef_add_op(&gemm->epilogue, EF_OP_ADD, ef_part(block, EF_BIAS));
}

void ef_add_exp_ops(ef_epilogue *epilogue, const ef_block *block) {
    ef_add_op(epilogue, EF_OP_SUBTRACT_LSE, ef_part(block, EF_LSE));
    ef_add_op(epilogue, EF_OP_SUBTRACT, ef_part(block, EF_LSE_REMAINDER));
    epilogue->ops[epilogue->op_count++] = (ef_epilogue_op){.kind = EF_OP_EXP};
}

ef_matrix ef_recompute_logits(ef_call *call, const ef_layer *layer, const ef_block *block) {
    const ef_matrix logits = ef_take_matrix(call, block->extents, layer->space.arithmetic);
    ef_gemm gemm;
    ef_start_logits(layer, block, &gemm);
    gemm.epilogue.y = logits;
    ef_run_gemm(call, &gemm);
    return logits;
}

typedef struct forward {
    const ef_layer *layer;
    ef_describe_gemm *describe;
} forward;

static void plan_forward(ef_call *call, const void *problem) {
    const forward *pass = problem;
    const ef_space *space = &pass->layer->space;
    for (ef_block block = ef_first_block(space, ef_space_extents(space)); block.valid;
         ef_next_block(call, &block)) {
        ef_gemm gemm;
        pass->describe(pass->layer, &block, &gemm);
        gemm.epilogue.y = ef_part(&block, EF_Y);
        ef_run_gemm(call, &gemm);
    }
}

ef_status ef_run_forward(ef_call *call, ef_layer *layer, ef_describe_gemm *describe) {
    const forward pass = {layer, describe};
    if (!ef_has(layer, EF_LSE) || layer->space.views[EF_LSE].output)
        return ef_run(call, plan_forward, &pass);
    return ef_run_with_lse(call, plan_forward, &pass, &layer->space, EF_LSE);
}
