/* ef_mlp_block and its backward. It keeps the first projections' result, and never the hidden
 * layer. */
#include "ops/blocks/frame.h"

typedef struct mlp {
    ef_frame frame;
    ef_activation activation;
    bool gated;
    int64_t width; /* N */
} mlp;

/* Makes the GEMM for [gate up] one with EF_FUSE_GATE, whose outputs `gating` has. */
static void fuse_gate(const mlp *block, ef_product *first, ef_gating *gating, ef_gemm *gemm) {
    const ef_projection_part *parts = first->group->parts;
    gating->gate_bias = ef_matrix_of(parts[0].given.bias);
    gating->value_bias = first->group->count > 1
                             ? ef_matrix_of(parts[1].given.bias)
                             : ef_matrix_at(gating->gate_bias, 0, 0, block->width);
    gemm->fusion = EF_FUSE_GATE;
    gemm->gating = gating;
    gemm->extents.columns = block->width;
    gemm->second_b =
        gemm->piece_count > 0 ? gemm->pieces[0].b : ef_matrix_at(gemm->b, 0, block->width, 0);
    gemm->piece_count = 0;
    if (gemm->term_count > 0)
        first->terms[0].second_b = ef_matrix_at(first->terms[0].b, 0, block->width, 0);
}

/* The value's half of z or dz. A plain MLP has none. */
static ef_matrix value_in(const mlp *block, ef_matrix z) {
    return block->gated ? ef_matrix_at(z, 0, 0, block->width) : (ef_matrix){0};
}

static ef_gating gating_of(const mlp *block, ef_matrix z) {
    return (ef_gating){.gate = z, .value = value_in(block, z), .activation = block->activation};
}

/* Also writes z, if that is present. */
static void find_hidden(const mlp *block, ef_frame_pass *pass, ef_matrix z, ef_matrix hidden) {
    ef_call *call = pass->call;
    const int64_t used = call->used;
    ef_gemm gemm = ef_describe_product(&pass->first, ef_enter_branch(pass));
    ef_gating gating = gating_of(block, z);
    if (block->gated) {
        gating.hidden = hidden;
        fuse_gate(block, &pass->first, &gating, &gemm);
    } else {
        ef_add_op(&gemm.epilogue, EF_OP_ADD, ef_join_biases(&pass->first));
        ef_add_op(&gemm.epilogue, EF_OP_STORE, z);
        ef_add_activation(&gemm.epilogue, EF_OP_ACTIVATE, block->activation, (ef_matrix){0});
        gemm.epilogue.y = hidden;
    }
    ef_run_gemm(call, &gemm);
    call->used = used;
}

static void plan_forward(ef_call *call, const void *untyped) {
    const mlp *block = untyped;
    const ef_frame *frame = &block->frame;
    ef_frame_pass pass;
    ef_start_frame(&pass, call, frame);
    const ef_matrix z =
        frame->args.save ? ef_keep(&pass, frame->first.outputs, frame->dtype) : (ef_matrix){0};
    if (!ef_keep_frame(&pass)) return;

    const ef_matrix hidden = ef_take_rows(&pass, block->width);
    const ef_few_rows few = {.gated = block->gated, .activation = block->activation, .y = hidden};
    if (!ef_try_few_rows(&pass, few)) find_hidden(block, &pass, z, hidden);
    ef_leave_branch(&pass, hidden);
}

/* Writes those of dz and hidden that are present. */
static void pass_gate(const mlp *block, ef_frame_pass *pass, ef_matrix z, ef_matrix dbranch,
                      ef_matrix dz, ef_matrix hidden) {
    ef_gating gating = gating_of(block, z);
    gating.dgate = dz;
    gating.dvalue = value_in(block, dz);
    gating.hidden = hidden;
    if (ef_present(dz)) {
        ef_gemm gemm = ef_describe_input_gradient(&pass->last, dbranch);
        gemm.fusion = EF_FUSE_GATE_GRADIENT;
        gemm.gating = &gating;
        /* The fused kernel wants padding that would part dgate from dvalue. */
        const bool may_fuse = block->width % 8 == 0 && gemm.epilogue.op_count == 0;
        (may_fuse ? ef_run_gemm : ef_compose_gate_gradient)(pass->call, &gemm);
    } else {
        ef_rebuild_hidden(pass->call, (ef_extents){1, pass->last.rows, block->width}, &gating);
    }
}

static void plan_backward(ef_call *call, const void *untyped) {
    const mlp *block = untyped;
    const ef_frame *frame = &block->frame;
    ef_frame_pass pass;
    ef_start_frame(&pass, call, frame);
    const ef_matrix z = ef_keep(&pass, frame->first.outputs, frame->dtype);
    if (!ef_keep_frame(&pass)) return;
    const ef_matrix dbranch = ef_enter_branch_backward(&pass);

    /* dz and hidden lie side by side, since a fused gate gives them one row stride. */
    const int64_t dz_columns = ef_needs_first_gradient(frame) ? frame->first.outputs : 0;
    const bool needs_hidden = ef_needs_input(&frame->last);
    const ef_matrix both =
        ef_take_rows(&pass, ef_round_up(dz_columns, 8) + (needs_hidden ? block->width : 0));
    const ef_matrix dz = dz_columns > 0 ? both : (ef_matrix){0};
    const ef_matrix hidden =
        needs_hidden ? ef_matrix_at(both, 0, 0, ef_round_up(dz_columns, 8)) : (ef_matrix){0};
    const int64_t used = call->used;
    pass_gate(block, &pass, z, dbranch, dz, hidden);
    call->used = used;
    ef_finish_gradients(&pass.last, hidden, dbranch);
    ef_leave_branch_backward(&pass, dz);
}

static ef_status run(ef_call *call, const ef_mlp_block_args *args, const ef_tensor *dy,
                     const ef_gradient *dx) {
    static const ef_projection_names names[] = {EF_PROJECTION_NAMES("gate", "."),
                                                EF_PROJECTION_NAMES("up", "."),
                                                EF_PROJECTION_NAMES("down", ".")};
    mlp block;
    ef_frame *frame = &block.frame;
    ef_check_activation(call, "activation", args->activation);
    ef_require(call, !args->gate || !args->joined, "gate cannot be given with joined");
    ef_list_frame(call, frame, args, dy, dx);
    if (args->gate)
        ef_list_projection(call, &frame->table, &frame->first, &names[0], args->gate, 1, dx);
    ef_list_projection(call, &frame->table, &frame->first, &names[1], args->up, 2, dx);
    ef_list_projection(call, &frame->table, &frame->last, &names[2], args->down, 3, dx);
    ef_named_axes named;
    if (!ef_bind_frame(call, frame, &named)) return call->status;

    block.activation = args->activation;
    block.gated = args->gate || args->joined;
    block.width = frame->first.parts[0].outputs.count / (args->joined ? 2 : 1);
    ef_require(call, !block.gated || frame->first.outputs == 2 * block.width,
               args->joined ? "with joined, up.weight needs an even number of rows"
                            : "gate.weight and up.weight need the same shape");
    ef_check_last(call, frame, block.width);
    return ef_run(call, dx ? plan_backward : plan_forward, &block);
}

ef_status ef_mlp_block(const ef_mlp_block_args *given, const ef_exec *exec) {
    ef_call call;
    ef_mlp_block_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    return run(&call, &args, NULL, NULL);
}

ef_status ef_mlp_block_backward(const ef_mlp_block_backward_args *given, const ef_exec *exec) {
    ef_call call;
    ef_mlp_block_backward_args args;
    ef_mlp_block_args block;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_import(&call, "block", call.status == EF_OK ? args.block : NULL, &block, sizeof block);
    return run(&call, &block, args.dy, &args.dx);
}
