/* ef_softmax and its backward. */
#include "ops/bare_lse.h"
#include "ops/gradients.h"

enum {
    X = EF_SOFTMAX_X,
    BIAS = EF_SOFTMAX_BIAS,
    MASK = EF_SOFTMAX_MASK,
    RESULT = EF_SOFTMAX_RESULT,
    LSE = EF_SOFTMAX_LSE,
    LSE_REMAINDER = EF_SOFTMAX_LSE_REMAINDER,
    FORWARD_SLOTS,
    DY = EF_SOFTMAX_DY,
    DLSE = EF_SOFTMAX_DLSE,
    DBIAS = EF_SOFTMAX_SLOTS,
    UNREAD, /* whichever of x and y is checked, but not needed */
    BACKWARD_SLOTS,
};

static ef_scoring scoring_of(const ef_block *block, double scale) {
    return (ef_scoring){scale, ef_part(block, BIAS), ef_part(block, MASK)};
}

/* ---- Forward --------------------------------------------------------------------------------- */

typedef struct forward {
    const ef_softmax_args *args;
    double scale;
    ef_space space;
} forward;

static void plan_forward(ef_call *call, const void *untyped) {
    const forward *problem = untyped;
    const ef_softmax_args *args = problem->args;
    const ef_space *space = &problem->space;
    if (space->extents[EF_AXIS_COLUMNS] == 0 && (args->lse_is_given || !args->lse)) return;
    for (ef_block block = ef_whole_block(space); block.valid; ef_next_problem(call, &block)) {
        const ef_softmax_problem softmax = {
            .extents = block.extents,
            .x = ef_part(&block, X),
            .y = ef_part(&block, RESULT),
            .normalization = {.lse = ef_part(&block, LSE),
                              .lse_remainder = ef_part(&block, LSE_REMAINDER),
                              .log = args->log,
                              .zero_masked_rows = args->zero_masked_rows},
            .scoring = scoring_of(&block, problem->scale),
            .lse_is_given = args->lse_is_given,
            .space = call->backend->takes_spaces ? space : NULL};
        call->backend->softmax(call, &softmax);
    }
}

ef_status ef_softmax(const ef_softmax_args *given, const ef_exec *exec) {
    ef_call call;
    ef_softmax_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_check_reserved(&call, args.reserved);
    ef_require(&call, args.y || args.lse, "y and lse are both null");
    ef_check_remainder(&call, args.lse, args.lse_remainder);
    ef_require(&call, !args.lse_is_given || (args.y && args.lse),
               "lse_is_given needs both lse and y");
    const uint32_t statistic = EF_STATISTIC | (args.lse_is_given ? 0 : EF_OUTPUT);
    const ef_operand operands[FORWARD_SLOTS] = {
        [X] = {"x", args.x, "MN", EF_REQUIRED | EF_DEFINES | EF_IN_PLACE},
        [BIAS] = {"bias", args.bias, "MN", EF_BROADCASTS},
        [MASK] = {"mask", args.mask, "MN", EF_BROADCASTS | EF_BOOLEAN},
        [RESULT] = {"y", args.y, "MN", EF_OUTPUT | EF_IN_PLACE},
        [LSE] = {"lse", args.lse, "M", statistic},
        [LSE_REMAINDER] = {"lse_remainder", args.lse_remainder, "M", statistic},
    };
    forward problem;
    problem.args = &args;
    problem.scale = ef_read_number(&call, "scale", args.scale, 1);
    if (!ef_bind_along(&call, operands, FORWARD_SLOTS, args.axis, &problem.space))
        return call.status;
    ef_fold_by_strides(&problem.space, args.y ? RESULT : X, false);
    if (!args.lse_is_given) return ef_run(&call, plan_forward, &problem);
    return ef_run_with_lse(&call, plan_forward, &problem, &problem.space, LSE);
}

/* ---- Backward -------------------------------------------------------------------------------- */

typedef struct backward {
    const ef_softmax_backward_args *args;
    double scale;
    bool rebuilds; /* probabilities from x and the lse */
    ef_space space;
} backward;

/* Writes factor * dz to the view in RESULT. */
static void differentiate(ef_call *call, const backward *problem, const ef_space *space,
                          double factor, bool add) {
    const ef_softmax_backward_args *args = problem->args;
    for (ef_block block = ef_whole_block(space); block.valid; ef_next_problem(call, &block)) {
        const ef_softmax_gradient gradient = {
            .extents = block.extents,
            .source = ef_part(&block, X),
            .dy = ef_part(&block, DY),
            .dx = ef_part(&block, RESULT),
            .lse = ef_part(&block, LSE),
            .lse_remainder = ef_part(&block, LSE_REMAINDER),
            .dlse = ef_part(&block, DLSE),
            .scoring = scoring_of(&block, problem->rebuilds ? problem->scale : 1),
            .dx_scale = factor,
            .log = args->log,
            .lse_is_given = args->lse_is_given,
            .add = add,
            .add_dlse = args->dgiven_lse.add,
            .space = call->backend->takes_spaces ? space : NULL};
        call->backend->softmax_gradient(call, &gradient);
    }
}

static void write_dz(ef_call *call, const backward *problem, const ef_space *space, bool add) {
    ef_space aimed = *space;
    aimed.views[RESULT] = space->views[DBIAS];
    if (problem->args->lse_is_given) aimed.views[DLSE].dtype = 0;
    differentiate(call, problem, &aimed, 1, add);
}

static void write_dbias_terms(ef_call *call, const ef_space *space, int slot, const void *problem) {
    (void)slot;
    write_dz(call, problem, space, false);
}

static void plan_backward(ef_call *call, const void *untyped) {
    const backward *problem = untyped;
    const ef_softmax_backward_args *args = problem->args;
    const ef_space *space = &problem->space;
    if (ef_has_no_elements(space)) {
        ef_clear_gradient(call, args->dbias);
        ef_clear_gradient(call, args->dgiven_lse);
        return;
    }

    /* dx comes last, because it may overwrite an input. */
    if (ef_is_broadcast(space, &space->views[DBIAS]))
        ef_sum_gradient(call, space, DBIAS, args->dbias.add, write_dbias_terms, problem, true);
    else if (args->dbias.tensor)
        write_dz(call, problem, space, args->dbias.add);
    if (args->dx.tensor || args->dgiven_lse.tensor)
        differentiate(call, problem, space, problem->scale, args->dx.add);
}

ef_status ef_softmax_backward(const ef_softmax_backward_args *given, const ef_exec *exec) {
    ef_call call;
    ef_softmax_backward_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_require(&call, args.dy || args.dlse, "dy and dlse are both null");
    ef_require(&call, args.y || (args.x && args.lse), "y is null, so x and lse are needed");
    ef_check_remainder(&call, args.lse, args.lse_remainder);
    ef_require(&call, !args.lse_is_given || !args.dlse, "dlse cannot be given with lse_is_given");
    ef_require(&call, args.lse_is_given || !args.dgiven_lse.tensor,
               "dgiven_lse needs lse_is_given");
    ef_operand operands[BACKWARD_SLOTS] = {
        [BIAS] = {"bias", args.bias, "MN", EF_BROADCASTS},
        [MASK] = {"mask", args.mask, "MN", EF_BROADCASTS | EF_BOOLEAN},
        [RESULT] = ef_gradient_operand("dx", args.dx, "MN", EF_IN_PLACE),
        [LSE] = {"lse", args.lse, "M", EF_STATISTIC},
        [LSE_REMAINDER] = {"lse_remainder", args.lse_remainder, "M", EF_STATISTIC},
        [DY] = {"dy", args.dy, "MN", EF_IN_PLACE},
        [DLSE] = {"dlse", args.dlse, "M", EF_STATISTIC},
        [DBIAS] = ef_gradient_operand("dbias", args.dbias, "MN", EF_BROADCASTS),
    };
    if (args.lse_is_given)
        operands[DLSE] = ef_gradient_operand("dgiven_lse", args.dgiven_lse, "M", EF_STATISTIC);

    backward problem;
    problem.args = &args;
    problem.rebuilds = args.x && args.lse;
    operands[problem.rebuilds ? X : UNREAD] = (ef_operand){"x", args.x, "MN", EF_IN_PLACE};
    operands[problem.rebuilds ? UNREAD : X] = (ef_operand){"y", args.y, "MN", EF_IN_PLACE};
    operands[args.x && !problem.rebuilds ? UNREAD : X].flags |= EF_DEFINES;

    ef_space *space = &problem.space;
    problem.scale = ef_read_number(&call, "scale", args.scale, 1);
    if (!ef_bind_along(&call, operands, BACKWARD_SLOTS, args.axis, space)) return call.status;
    ef_check_same_shape(&call, &operands[BIAS], &operands[DBIAS]);
    space->views[UNREAD].dtype = 0;
    if (!problem.rebuilds)
        space->views[BIAS].dtype = space->views[LSE].dtype = space->views[LSE_REMAINDER].dtype = 0;
    ef_fold_by_strides(space, args.dx.tensor ? RESULT : X, false);
    return ef_run_with_lse(&call, plan_backward, &problem, space, LSE);
}
