/* ef_linear_softmax and its backward. */
#include "ops/linear/backward.h"

static void describe_softmax(const ef_layer *layer, const ef_block *block, ef_gemm *gemm) {
    const ef_linear_softmax_args *args = layer->options;
    ef_start_logits(layer, block, gemm);
    gemm->fusion = EF_FUSE_SOFTMAX;
    gemm->normalization = (ef_normalization){.lse = ef_part(block, EF_LSE),
                                             .lse_remainder = ef_part(block, EF_LSE_REMAINDER),
                                             .log = args->log,
                                             .zero_masked_rows = args->zero_masked_rows};
}

ef_status ef_linear_softmax(const ef_linear_softmax_args *given, const ef_exec *exec) {
    ef_call call;
    ef_linear_softmax_args args;
    if (!ef_begin(&call, __func__, exec) || !ef_import(&call, "args", given, &args, sizeof args))
        return call.status;

    ef_operand operands[EF_FORWARD_SLOTS] = {
        [EF_Y] = {"y", args.y, EF_FORM_MN, EF_OUTPUT},
        [EF_LSE] = {"lse", args.lse, EF_FORM_M, EF_OUTPUT | EF_STATISTIC},
        [EF_LSE_REMAINDER] = {"lse_remainder", args.lse_remainder, EF_FORM_M,
                              EF_OUTPUT | EF_STATISTIC},
    };
    ef_layer_inputs(operands, args.x, args.weight, args.bias, EF_REQUIRED);

    ef_layer layer;
    layer.options = &args;
    if (!ef_require(&call, args.y || args.lse, "y and lse are both null") ||
        !ef_check_remainder(&call, args.lse, args.lse_remainder) ||
        !ef_bind_layer(&call, &layer, operands, EF_FORWARD_SLOTS, args.scale))
        return call.status;
    ef_fold(&layer.space, false);
    return ef_run_forward(&call, &layer, describe_softmax);
}

/* exp(y) would magnify the rounding of a 16-bit log-softmax: by 3% where y is -10 in bf16. And only
 * the lse tells a wholly masked row, whose dlse counts for nothing, from one that holds a NaN. */
static bool reads_y(const ef_linear_softmax_backward_args *args) {
    return args->dy && args->y && !(args->log && ef_dtype_size(args->y->dtype) == 2);
}

/* With only the lse upstream, dz = exp(z - lse) * dlse is the epilogue of one GEMM. */
static ef_matrix derive_from_dlse(ef_pass *pass) {
    ef_call *call = pass->call;
    const ef_layer *layer = &pass->backward->layer;
    const ef_block *block = &pass->block;

    /* That epilogue takes an lse of +inf for an empty row, but here it is an overflow, which the
     * gradient must show. 0 * relu(lse) + dlse is NaN for such rows, and dlse for all others. */
    const ef_extents as_row = {block->extents.batch, 1, block->extents.rows};
    const ef_matrix factor = ef_take_matrix(call, as_row, layer->space.arithmetic);
    ef_map map = {.extents = as_row,
                  .source = ef_transposed(ef_part(block, EF_LSE)),
                  .epilogue = {.scale = 1,
                               .y = factor,
                               .op_count = 1,
                               .ops = {{.kind = EF_OP_ACTIVATE, .activation = EF_RELU}}}};
    call->backend->map(call, &map);
    map.source = factor;
    map.epilogue = (ef_epilogue){.scale = 0, .y = factor};
    ef_add_op(&map.epilogue, EF_OP_ADD, ef_transposed(ef_part(block, EF_DLSE)));
    call->backend->map(call, &map);

    ef_matrix per_row = ef_transposed(factor);
    per_row.column_stride = 0;
    return ef_recompute_exp_times(pass, per_row);
}

static ef_matrix derive_softmax(ef_pass *pass) {
    const ef_layer *layer = &pass->backward->layer;
    const ef_linear_softmax_backward_args *args = layer->options;
    const ef_block *block = &pass->block;
    if (!args->dy) return derive_from_dlse(pass);

    ef_softmax_gradient gradient = {.extents = block->extents,
                                    .source = ef_part(block, EF_Y),
                                    .dy = ef_part(block, EF_DY),
                                    .dx =
                                        ef_take_matrix(pass->call, block->extents, pass->dz_dtype),
                                    .dlse = ef_part(block, EF_DLSE),
                                    .scoring.scale = 1,
                                    .dx_scale = 1,
                                    .log = args->log};
    if (!reads_y(args)) {
        gradient.source = ef_recompute_logits(pass->call, layer, block);
        gradient.lse = ef_part(block, EF_LSE);
        gradient.lse_remainder = ef_part(block, EF_LSE_REMAINDER);
    }
    pass->call->backend->softmax_gradient(pass->call, &gradient);
    return gradient.dx;
}

ef_status ef_linear_softmax_backward(const ef_linear_softmax_backward_args *given,
                                     const ef_exec *exec) {
    ef_call call;
    ef_linear_softmax_backward_args args;
    if (!ef_begin(&call, __func__, exec) || !ef_import(&call, "args", given, &args, sizeof args))
        return call.status;
    if (!ef_check_reserved(&call, args.reserved) ||
        !ef_require(&call, args.dy || args.dlse, "dy and dlse are both null") ||
        !ef_require(&call, args.y || args.lse, "y and lse are both null") ||
        !ef_check_remainder(&call, args.lse, args.lse_remainder) ||
        !ef_require(&call, args.dy || args.lse,
                    "lse is null, but dlse without dy needs it: y cannot tell a wholly masked row "
                    "from one with a NaN") ||
        !ef_require(&call, args.lse || reads_y(&args),
                    "lse is null, but the gradient of a 16-bit log-softmax needs it"))
        return call.status;

    ef_backward backward;
    ef_start_backward(&backward, args.x, args.weight, args.bias, !reads_y(&args));
    ef_operand *operands = backward.operands;
    operands[EF_Y] = (ef_operand){"y", args.y, EF_FORM_MN, 0};
    operands[EF_LSE] = (ef_operand){"lse", args.lse, EF_FORM_M, EF_STATISTIC};
    operands[EF_LSE_REMAINDER] =
        (ef_operand){"lse_remainder", args.lse_remainder, EF_FORM_M, EF_STATISTIC};
    operands[EF_DY] = (ef_operand){"dy", args.dy, EF_FORM_MN, 0};
    operands[EF_DLSE] = (ef_operand){"dlse", args.dlse, EF_FORM_M, EF_STATISTIC};
    ef_add_gradients(&backward, args.dx, args.dweight, args.dbias);
    backward.layer.options = &args;
    backward.derive = derive_softmax;
    backward.scratch_matrices = !reads_y(&args) && args.dy;

    if (!ef_bind_backward(&call, &backward, args.scale)) return call.status;
    ef_fold(&backward.layer.space, false);
    return ef_run_backward(&call, &backward);
}
