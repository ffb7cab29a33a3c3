/* ef_linear_exp and its backward. */
#include "ops/linear/backward.h"

static void add_lse(ef_operand *operands, const ef_tensor *lse, const ef_tensor *remainder,
                    bool per_column, uint32_t lse_flags) {
    const ef_form form = per_column ? EF_FORM_N : EF_FORM_M;
    const uint32_t flags = EF_BROADCASTS | EF_STATISTIC;
    operands[EF_LSE] = (ef_operand){"lse", lse, form, flags | lse_flags};
    operands[EF_LSE_REMAINDER] = (ef_operand){"lse_remainder", remainder, form, flags};
}

static void describe_exp(const ef_layer *layer, const ef_block *block, ef_gemm *gemm) {
    ef_start_logits(layer, block, gemm);
    ef_add_exp_ops(&gemm->epilogue, block);
}

ef_status ef_linear_exp(const ef_linear_exp_args *given, const ef_exec *exec) {
    ef_call call;
    ef_linear_exp_args args;
    if (!ef_begin(&call, __func__, exec) || !ef_import(&call, "args", given, &args, sizeof args))
        return call.status;

    ef_operand operands[EF_FORWARD_SLOTS] = {
        [EF_Y] = {"y", args.y, EF_FORM_MN, EF_REQUIRED | EF_OUTPUT},
    };
    ef_layer_inputs(operands, args.x, args.weight, args.bias, EF_REQUIRED);
    add_lse(operands, args.lse, args.lse_remainder, args.lse_per_column, EF_REQUIRED);

    ef_layer layer;
    if (!ef_check_reserved(&call, args.reserved) ||
        !ef_bind_layer(&call, &layer, operands, EF_FORWARD_SLOTS, args.scale))
        return call.status;
    ef_fold(&layer.space, true);
    return ef_run_forward(&call, &layer, describe_exp);
}

/* dz = y * dy, and the lse gets the negative of its sum. */
static ef_matrix derive_exp(ef_pass *pass) {
    ef_map map = {.source = ef_part(&pass->block, EF_Y)};
    const ef_matrix dy = ef_part(&pass->block, EF_DY);
    ef_add_op(&map.epilogue, EF_OP_MULTIPLY, dy);
    const ef_matrix dz = ef_present(map.source) ? ef_map_to_scratch(pass, &map, pass->dz_dtype)
                                                : ef_recompute_exp_times(pass, dy);
    ef_deposit(pass, EF_DLSE, dz, -1);
    return dz;
}

ef_status ef_linear_exp_backward(const ef_linear_exp_backward_args *given, const ef_exec *exec) {
    ef_call call;
    ef_linear_exp_backward_args args;
    if (!ef_begin(&call, __func__, exec) || !ef_import(&call, "args", given, &args, sizeof args))
        return call.status;

    ef_backward backward;
    ef_start_backward(&backward, args.x, args.weight, args.bias, !args.y);
    add_lse(backward.operands, args.lse, args.lse_remainder, args.lse_per_column, 0);
    backward.operands[EF_Y] = (ef_operand){"y", args.y, EF_FORM_MN, 0};
    backward.operands[EF_DY] = (ef_operand){"dy", args.dy, EF_FORM_MN, EF_REQUIRED};
    ef_add_gradients(&backward, args.dx, args.dweight, args.dbias);
    ef_add_gradient(&backward, EF_DLSE, "dgiven_lse", args.dgiven_lse, EF_LSE);
    backward.derive = derive_exp;

    if (!ef_check_reserved(&call, args.reserved) ||
        !ef_require(&call, args.y || args.lse, "y and lse are both null") ||
        !ef_check_remainder(&call, args.lse, args.lse_remainder) ||
        !ef_bind_backward(&call, &backward, args.scale))
        return call.status;
    ef_fold(&backward.layer.space, true);
    return ef_run_backward(&call, &backward);
}
