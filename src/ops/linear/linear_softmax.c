/* ef_linear_softmax and its backward. */
#include "ops/linear/layer.h"

static void describe_softmax(const ef_pass *pass, ef_gemm *gemm) {
    const ef_linear_softmax_args *args = pass->layer->options;
    const ef_block *block = &pass->block;
    ef_add_op(&gemm->epilogue, EF_OP_ADD, ef_part(block, EF_BIAS));
    gemm->fusion = EF_FUSE_SOFTMAX;
    gemm->normalization = (ef_normalization){.lse = ef_part(block, EF_LSE),
                                             .lse_remainder = ef_part(block, EF_LSE_REMAINDER),
                                             .log = args->log,
                                             .zero_masked_rows = args->zero_masked_rows};
}

ef_status ef_linear_softmax(const ef_linear_softmax_args *given, const ef_exec *exec) {
    ef_call call;
    ef_linear_softmax_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_require(&call, args.y || args.lse, "y and lse are both null");
    ef_check_remainder(&call, args.lse, args.lse_remainder);
    ef_operand operands[EF_FORWARD_SLOTS] = {
        EF_LAYER_INPUTS(args, EF_REQUIRED),
        [EF_Y] = {"y", args.y, "MN", EF_OUTPUT},
        [EF_LSE] = {"lse", args.lse, "M", EF_OUTPUT | EF_STATISTIC},
        [EF_LSE_REMAINDER] = {"lse_remainder", args.lse_remainder, "M", EF_OUTPUT | EF_STATISTIC},
    };
    const ef_layer layer = {operands, args.scale, &args, .normalizes = true,
                            .describe = describe_softmax};
    return ef_run_forward(&call, &layer);
}

/* exp(y) would magnify the rounding of a 16-bit log-softmax: by 3% where y is -10 in bf16. And only
 * the lse tells a wholly masked row, whose dlse counts for nothing, from one that holds a NaN. */
static bool reads_y(const ef_linear_softmax_backward_args *args) {
    return args->dy && args->y && !(args->log && ef_dtype_size(args->y->dtype) == 2);
}

/* With only the lse upstream, dz = exp(z - lse) * dlse is the epilogue of one GEMM. */
static ef_matrix derive_from_dlse(ef_pass *pass) {
    ef_call *call = pass->call;
    const ef_block *block = &pass->block;

    /* That epilogue takes an lse of +inf for an empty row, but here it is an overflow, which the
     * gradient must show. 0 * relu(lse) + dlse is NaN for such rows, and dlse for all others. */
    const ef_extents as_row = {block->extents.batch, 1, block->extents.rows};
    const ef_matrix factor = ef_take_matrix(call, as_row, pass->space->arithmetic);
    ef_map map = {as_row, ef_transposed(ef_part(block, EF_LSE)), ef_into(factor)};
    ef_add_activation(&map.epilogue, EF_OP_ACTIVATE, EF_RELU, (ef_matrix){0});
    call->backend->map(call, &map);
    map = (ef_map){as_row, factor, {.scale = 0, .y = factor}};
    ef_add_op(&map.epilogue, EF_OP_ADD, ef_transposed(ef_part(block, EF_DLSE)));
    call->backend->map(call, &map);

    ef_matrix per_row = ef_transposed(factor);
    per_row.column_stride = 0;
    return ef_recompute_exp_times(pass, per_row);
}

static ef_matrix derive_softmax(ef_pass *pass) {
    const ef_linear_softmax_backward_args *args = pass->layer->options;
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
        gradient.source = ef_recompute_logits(pass);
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
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_check_reserved(&call, args.reserved);
    ef_require(&call, args.dy || args.dlse, "dy and dlse are both null");
    ef_require(&call, args.y || args.lse, "y and lse are both null");
    ef_check_remainder(&call, args.lse, args.lse_remainder);
    ef_require(&call, args.dy || args.lse,
               "lse is null, but dlse without dy needs it: y cannot tell a wholly masked row "
               "from one with a NaN");
    const bool recomputes = !reads_y(&args);
    ef_require(&call, args.lse || !recomputes,
               "lse is null, but the gradient of a 16-bit log-softmax needs it");
    ef_operand operands[EF_BACKWARD_SLOTS] = {
        EF_LAYER_INPUTS(args, recomputes ? EF_REQUIRED : 0),
        EF_LAYER_GRADIENTS(args),
        [EF_Y] = {"y", args.y, "MN", 0},
        [EF_LSE] = {"lse", args.lse, "M", EF_STATISTIC},
        [EF_LSE_REMAINDER] = {"lse_remainder", args.lse_remainder, "M", EF_STATISTIC},
        [EF_DY] = {"dy", args.dy, "MN", 0},
        [EF_DLSE] = {"dlse", args.dlse, "M", EF_STATISTIC},
    };
    const ef_layer layer = {.operands = operands,
                            .scale = args.scale,
                            .options = &args,
                            .normalizes = true,
                            .derive = derive_softmax,
                            .recomputes = recomputes,
                            .scratch_matrices = recomputes && args.dy};
    return ef_run_backward(&call, &layer);
}
