/* ef_softmax and its backward. */
#include "core/backend.h"
#include "core/operands.h"

enum { X, Y, LSE, LSE_REMAINDER, FORWARD_SLOTS, DY = FORWARD_SLOTS, DLSE, DX, BACKWARD_SLOTS };

typedef struct rows {
    ef_space space;
    bool log, zero_masked_rows, add;
} rows;

/* `shaper` is the slot that gives the space its shape. */
static bool bind_rows(ef_call *call, ef_operand *operands, int count, int shaper, rows *problem) {
    operands[shaper].flags |= EF_REQUIRED | EF_DEFINES;
    if (!ef_require(call, operands[LSE].tensor || !operands[LSE_REMAINDER].tensor,
                    "lse_remainder needs lse") ||
        !ef_bind(call, operands, count, &problem->space))
        return false;
    if (operands[shaper].tensor->rank == 0)
        return ef_fail(call, EF_INVALID_ARGUMENT, "%s has rank 0, so it has no last axis",
                       operands[shaper].name);
    ef_fold(&problem->space, false);
    return true;
}

static void plan_softmax(ef_call *call, const void *untyped) {
    const rows *problem = untyped;
    const ef_space *space = &problem->space;
    for (ef_block block = ef_first_block(space, ef_space_extents(space)); block.valid;
         ef_next_block(&block)) {
        const ef_softmax_problem softmax = {
            .extents = block.extents,
            .x = ef_part(&block, X),
            .y = ef_part(&block, Y),
            .normalization = {.lse = ef_part(&block, LSE),
                              .lse_remainder = ef_part(&block, LSE_REMAINDER),
                              .log = problem->log,
                              .zero_masked_rows = problem->zero_masked_rows}};
        call->backend->softmax(call, &softmax);
    }
}

ef_status ef_softmax(const ef_softmax_args *given, const ef_exec *exec) {
    ef_call call;
    ef_softmax_args args;
    if (!ef_begin(&call, __func__, exec) || !ef_import(&call, "args", given, &args, sizeof args))
        return call.status;

    ef_operand operands[FORWARD_SLOTS] = {
        [X] = {"x", args.x, EF_FORM_MN, EF_IN_PLACE},
        [Y] = {"y", args.y, EF_FORM_MN, EF_OUTPUT | EF_IN_PLACE},
        [LSE] = {"lse", args.lse, EF_FORM_M, EF_OUTPUT | EF_STATISTIC},
        [LSE_REMAINDER] = {"lse_remainder", args.lse_remainder, EF_FORM_M,
                           EF_OUTPUT | EF_STATISTIC},
    };
    rows problem;
    problem.log = args.log;
    problem.zero_masked_rows = args.zero_masked_rows;
    if (!ef_require(&call, args.y || args.lse, "y and lse are both null") ||
        !bind_rows(&call, operands, FORWARD_SLOTS, X, &problem))
        return call.status;
    return ef_run(&call, plan_softmax, &problem);
}

static void plan_gradient(ef_call *call, const void *untyped) {
    const rows *problem = untyped;
    const ef_space *space = &problem->space;
    if (!space->views[DX].dtype || space->extents[EF_AXIS_COLUMNS] == 0) return;
    const bool rebuilds = space->views[X].dtype && space->views[LSE].dtype;
    for (ef_block block = ef_first_block(space, ef_space_extents(space)); block.valid;
         ef_next_block(&block)) {
        ef_softmax_gradient gradient = {.extents = block.extents,
                                        .source = ef_part(&block, rebuilds ? X : Y),
                                        .dy = ef_part(&block, DY),
                                        .dx = ef_part(&block, DX),
                                        .dlse = ef_part(&block, DLSE),
                                        .log = problem->log,
                                        .add = problem->add};
        if (rebuilds) {
            gradient.lse = ef_part(&block, LSE);
            gradient.lse_remainder = ef_part(&block, LSE_REMAINDER);
        }
        call->backend->softmax_gradient(call, &gradient);
    }
}

ef_status ef_softmax_backward(const ef_softmax_backward_args *given, const ef_exec *exec) {
    ef_call call;
    ef_softmax_backward_args args;
    if (!ef_begin(&call, __func__, exec) || !ef_import(&call, "args", given, &args, sizeof args))
        return call.status;

    ef_operand operands[BACKWARD_SLOTS] = {
        [X] = {"x", args.x, EF_FORM_MN, EF_IN_PLACE},
        [Y] = {"y", args.y, EF_FORM_MN, EF_IN_PLACE},
        [LSE] = {"lse", args.lse, EF_FORM_M, EF_STATISTIC},
        [LSE_REMAINDER] = {"lse_remainder", args.lse_remainder, EF_FORM_M, EF_STATISTIC},
        [DY] = {"dy", args.dy, EF_FORM_MN, EF_IN_PLACE},
        [DLSE] = {"dlse", args.dlse, EF_FORM_M, EF_STATISTIC},
        [DX] = {"dx", args.dx.tensor, EF_FORM_MN, EF_OUTPUT | (args.dx.add ? 0 : EF_IN_PLACE)},
    };
    rows problem;
    problem.log = args.log;
    problem.add = args.dx.add;
    if (!ef_require(&call, args.dy || args.dlse, "dy and dlse are both null") ||
        !ef_require(&call, args.y || (args.x && args.lse), "y is null, so x and lse are needed") ||
        !bind_rows(&call, operands, BACKWARD_SLOTS, args.x ? X : Y, &problem))
        return call.status;
    return ef_run(&call, plan_gradient, &problem);
}
