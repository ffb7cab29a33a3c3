/* ef_glu and its backward. */
#include "core/tensor.h"
#include "ops/gradients.h"
#include "ops/options.h"

enum { INPUT = EF_REQUIRED | EF_DEFINES | EF_BROADCASTS | EF_IN_PLACE };

typedef struct gating {
    ef_activation activation;
    const ef_operand *operands;
    ef_space space;
} gating;

/* Writes every output that the space has. The terms of a sum never add to the workspace. */
static void apply(ef_call *call, const gating *problem, const ef_space *space, bool may_add) {
    const bool add_dvalue = may_add && ef_adds(&problem->operands[EF_GLU_DVALUE]);
    const bool add_dgate = may_add && ef_adds(&problem->operands[EF_GLU_DGATE]);
    for (ef_block block = ef_whole_block(space); block.valid; ef_next_problem(call, &block)) {
        const ef_glu_problem glu = {.extents = block.extents,
                                    .value = ef_part(&block, EF_GLU_VALUE),
                                    .gate = ef_part(&block, EF_GLU_GATE),
                                    .dy = ef_part(&block, EF_GLU_DY),
                                    .y = ef_part(&block, EF_GLU_Y),
                                    .dvalue = ef_part(&block, EF_GLU_DVALUE),
                                    .dgate = ef_part(&block, EF_GLU_DGATE),
                                    .activation = problem->activation,
                                    .add_dvalue = add_dvalue,
                                    .add_dgate = add_dgate,
                                    .space = call->backend->takes_spaces ? space : NULL};
        call->backend->glu(call, &glu);
    }
}

static bool bind(ef_call *call, gating *problem, const ef_operand *operands,
                 ef_activation activation) {
    problem->operands = operands;
    problem->activation = activation;
    ef_check_activation(call, "activation", activation);
    return ef_bind(call, operands, EF_GLU_SLOTS, &problem->space);
}

static void plan_forward(ef_call *call, const void *untyped) {
    const gating *problem = untyped;
    if (!ef_has_no_elements(&problem->space)) apply(call, problem, &problem->space, false);
}

ef_status ef_glu(const ef_glu_args *given, const ef_exec *exec) {
    ef_call call;
    ef_glu_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_check_reserved(&call, args.reserved);
    const ef_operand operands[EF_GLU_SLOTS] = {
        [EF_GLU_VALUE] = {"value", args.value, "MN", INPUT},
        [EF_GLU_GATE] = {"gate", args.gate, "MN", INPUT},
        [EF_GLU_Y] = {"y", args.y, "MN", EF_REQUIRED | EF_OUTPUT | EF_IN_PLACE},
    };
    gating problem;
    if (!bind(&call, &problem, operands, args.activation)) return call.status;
    ef_fold_by_strides(&problem.space, EF_GLU_Y, true);
    return ef_run(&call, plan_forward, &problem);
}

static void write_terms(ef_call *call, const ef_space *space, int slot, const void *problem) {
    ef_space alone = *space;
    alone.views[slot == EF_GLU_DVALUE ? EF_GLU_DGATE : EF_GLU_DVALUE].dtype = 0;
    apply(call, problem, &alone, false);
}

static void plan_backward(ef_call *call, const void *untyped) {
    const gating *problem = untyped;
    const ef_space *space = &problem->space;
    /* Sums come first, because the other gradient may overwrite an input. */
    ef_space rest = *space;
    for (int slot = EF_GLU_DVALUE; slot <= EF_GLU_DGATE; slot++) {
        const ef_operand *gradient = &problem->operands[slot];
        if (ef_has_no_elements(space)) {
            ef_clear_gradient(call, ef_gradient_in(gradient));
        } else if (ef_is_broadcast(space, &space->views[slot])) {
            ef_sum_gradient(call, space, slot, ef_adds(gradient), write_terms, problem, false);
        } else {
            continue;
        }
        rest.views[slot].dtype = 0;
    }
    if (rest.views[EF_GLU_DVALUE].dtype || rest.views[EF_GLU_DGATE].dtype)
        apply(call, problem, &rest, true);
}

static ef_operand gradient_of(const char *name, ef_gradient gradient, const ef_tensor *dy) {
    const bool in_place = !ef_tensor_fault(gradient.tensor) && !ef_tensor_fault(dy) &&
                          ef_same_shape(gradient.tensor, dy);
    return ef_gradient_operand(name, gradient, "MN", EF_BROADCASTS | (in_place ? EF_IN_PLACE : 0));
}

ef_status ef_glu_backward(const ef_glu_backward_args *given, const ef_exec *exec) {
    ef_call call;
    ef_glu_backward_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_check_reserved(&call, args.reserved);
    const ef_operand operands[EF_GLU_SLOTS] = {
        [EF_GLU_VALUE] = {"value", args.value, "MN", INPUT},
        [EF_GLU_GATE] = {"gate", args.gate, "MN", INPUT},
        [EF_GLU_DY] = {"dy", args.dy, "MN", EF_REQUIRED | EF_IN_PLACE},
        [EF_GLU_DVALUE] = gradient_of("dvalue", args.dvalue, args.dy),
        [EF_GLU_DGATE] = gradient_of("dgate", args.dgate, args.dy),
    };
    gating problem;
    if (!bind(&call, &problem, operands, args.activation)) return call.status;
    ef_check_same_shape(&call, &operands[EF_GLU_VALUE], &operands[EF_GLU_DVALUE]);
    ef_check_same_shape(&call, &operands[EF_GLU_GATE], &operands[EF_GLU_DGATE]);

    int leader = EF_GLU_DY;
    for (int slot = EF_GLU_DVALUE; slot <= EF_GLU_DGATE; slot++)
        if (operands[slot].tensor && ef_same_shape(operands[slot].tensor, args.dy)) leader = slot;
    ef_fold_by_strides(&problem.space, leader, true);
    return ef_run(&call, plan_backward, &problem);
}
