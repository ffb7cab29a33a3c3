/* ef_linear_exp and its backward. */
#include "ops/linear/layer.h"

enum { GIVEN_LSE = EF_BROADCASTS | EF_STATISTIC };

static void describe_exp(const ef_pass *pass, ef_gemm *gemm) {
    ef_epilogue *epilogue = &gemm->epilogue;
    ef_add_op(epilogue, EF_OP_ADD, ef_part(&pass->block, EF_BIAS));
    ef_add_op(epilogue, EF_OP_SUBTRACT_LSE, ef_part(&pass->block, EF_LSE));
    ef_add_op(epilogue, EF_OP_SUBTRACT, ef_part(&pass->block, EF_LSE_REMAINDER));
    epilogue->ops[epilogue->op_count++] = (ef_epilogue_op){.kind = EF_OP_EXP};
}

ef_matrix ef_recompute_exp_times(const ef_pass *pass, ef_matrix factor) {
    ef_gemm gemm;
    ef_start_gemm(pass, &gemm);
    describe_exp(pass, &gemm);
    ef_add_op(&gemm.epilogue, EF_OP_MULTIPLY, factor);
    const ef_matrix dz = gemm.epilogue.y = ef_take_matrix(pass->call, gemm.extents, pass->dz_dtype);
    ef_run_gemm(pass->call, &gemm);
    return dz;
}

ef_status ef_linear_exp(const ef_linear_exp_args *given, const ef_exec *exec) {
    ef_call call;
    ef_linear_exp_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_check_reserved(&call, args.reserved);
    const char *axis = args.lse_per_column ? "N" : "M";
    ef_operand operands[EF_FORWARD_SLOTS] = {
        EF_LAYER_INPUTS(args, EF_REQUIRED),
        [EF_LSE] = {"lse", args.lse, axis, GIVEN_LSE | EF_REQUIRED},
        [EF_LSE_REMAINDER] = {"lse_remainder", args.lse_remainder, axis, GIVEN_LSE},
        [EF_Y] = {"y", args.y, "MN", EF_REQUIRED | EF_OUTPUT},
    };
    return ef_run_forward(&call, &(ef_layer){operands, args.scale, .describe = describe_exp});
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
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_check_reserved(&call, args.reserved);
    ef_require(&call, args.y || args.lse, "y and lse are both null");
    ef_check_remainder(&call, args.lse, args.lse_remainder);
    const char *axis = args.lse_per_column ? "N" : "M";
    ef_operand operands[EF_BACKWARD_SLOTS] = {
        EF_LAYER_INPUTS(args, args.y ? 0 : EF_REQUIRED),
        EF_LAYER_GRADIENTS(args),
        [EF_LSE] = {"lse", args.lse, axis, GIVEN_LSE},
        [EF_LSE_REMAINDER] = {"lse_remainder", args.lse_remainder, axis, GIVEN_LSE},
        [EF_Y] = {"y", args.y, "MN", 0},
        [EF_DY] = {"dy", args.dy, "MN", EF_REQUIRED},
        [EF_DLSE] = ef_gradient_operand("dgiven_lse", args.dgiven_lse, axis, GIVEN_LSE),
    };
    const ef_layer layer = {operands, args.scale, .derive = derive_exp, .recomputes = !args.y};
    return ef_run_backward(&call, &layer);
}
