/* The backward of ef_linear_glu and ef_gated_mlp. For each block of rows it gets dgate and dvalue,
 * and with a down projection the hidden layer too; all else is GEMMs with those. */
#include "ops/gradients.h"
#include "ops/linear/gated.h"

/* Where a running backward stands. */
typedef struct pass {
    ef_call *call;
    const ef_gated *layer;
    ef_block block;
    ef_dtype dtype;                  /* of its scratch */
    ef_share shares[EF_GATED_SLOTS]; /* of this block in each parameter's gradient */
} pass;

static bool projects(const ef_gated *layer) {
    return ef_gated_has(layer, EF_GATED_WEIGHTS + EF_DOWN);
}

static bool wants_parameters(const ef_gated *layer, int which) {
    return ef_gated_has(layer, EF_GATED_DWEIGHTS + which) ||
           ef_gated_has(layer, EF_GATED_DBIASES + which);
}

/* Whether any gradient lies behind the gate. */
static bool passes_gate(const ef_gated *layer) {
    return ef_gated_has(layer, EF_GATED_DX) || wants_parameters(layer, EF_GATE) ||
           wants_parameters(layer, EF_VALUE);
}

static bool needs_hidden(const ef_gated *layer) {
    return ef_gated_has(layer, EF_GATED_DWEIGHTS + EF_DOWN);
}

/* dgate, dvalue and hidden, as far as they are needed, side by side in the rows of one matrix. */
static void take_scratch(const pass *state, ef_gating *gating) {
    const ef_gated *layer = state->layer;
    const int64_t part = ef_round_up(layer->width, 8),
                  gradients = passes_gate(layer) ? 2 * part : 0;
    const ef_extents extents = {1, state->block.extents.rows,
                                gradients + (needs_hidden(layer) ? part : 0)};
    const ef_matrix all = ef_take_matrix(state->call, extents, state->dtype);
    if (needs_hidden(layer)) gating->hidden = ef_matrix_at(all, 0, 0, gradients);
    if (!passes_gate(layer)) return;
    gating->dgate = all;
    gating->dvalue = ef_matrix_at(all, 0, 0, part);
}

/* The gradients of one projection's weight and bias, from its input and that of its output. */
static void reach_parameters(const pass *state, int which, ef_matrix input, ef_matrix doutput) {
    const ef_gated *layer = state->layer;
    if (!wants_parameters(layer, which)) return;
    const int64_t outputs = which == EF_DOWN ? layer->outputs : layer->width;
    const int64_t inputs = which == EF_DOWN ? layer->width : layer->inputs;
    const bool has_dweight = ef_gated_has(layer, EF_GATED_DWEIGHTS + which);
    ef_gemm gemm = {.extents = {1, outputs, has_dweight ? inputs : 0},
                    .k = state->block.extents.rows,
                    .a = ef_transposed(doutput),
                    .b = ef_transposed(input)};
    ef_epilogue dbias;
    ef_aim_share(&state->shares[EF_GATED_DWEIGHTS + which], 1, NULL, &gemm.epilogue);
    ef_aim_share(&state->shares[EF_GATED_DBIASES + which], 1, NULL, &dbias);
    if (ef_present(dbias.y)) gemm.a_sums = &dbias;
    ef_run_gemm(state->call, &gemm);
}

/* dx = dgate * gate_weight + dvalue * value_weight, rounded once. */
static void reach_x(const pass *state, const ef_gating *gating) {
    const ef_gated *layer = state->layer;
    if (!ef_gated_has(layer, EF_GATED_DX)) return;
    const ef_gemm_term value = {
        layer->width, gating->dvalue,
        .b = ef_transposed(ef_gated_parameter(layer, EF_GATED_WEIGHTS + EF_VALUE))};
    ef_gemm gemm = {.extents = {1, state->block.extents.rows, layer->inputs},
                    .k = layer->width,
                    .a = gating->dgate,
                    .b = ef_transposed(ef_gated_parameter(layer, EF_GATED_WEIGHTS + EF_GATE)),
                    .epilogue = ef_into(ef_part(&state->block, EF_GATED_DX)),
                    .term_count = layer->width > 0,
                    .terms = &value};
    if (ef_adds(&layer->operands[EF_GATED_DX]))
        ef_add_op(&gemm.epilogue, EF_OP_ADD, gemm.epilogue.y);
    ef_run_gemm(state->call, &gemm);
}

/* Writes the outputs of `gating`. */
static void pass_gate(const pass *state, ef_matrix dy, const ef_gating *gating) {
    const ef_gated *layer = state->layer;
    if (projects(layer) && passes_gate(layer)) {
        ef_gemm gemm = {.extents = state->block.extents,
                        .k = layer->outputs,
                        .a = dy,
                        .b = ef_transposed(ef_gated_parameter(layer, EF_GATED_WEIGHTS + EF_DOWN)),
                        .fusion = EF_FUSE_GATE_GRADIENT,
                        .gating = gating};
        ef_run_gemm(state->call, &gemm);
    } else {
        const ef_glu_problem glu =
            ef_glu_of(state->block.extents, gating, passes_gate(layer) ? dy : (ef_matrix){0});
        state->call->backend->glu(state->call, &glu);
    }
}

static void run_block(const pass *state) {
    ef_call *call = state->call;
    const ef_gated *layer = state->layer;
    const ef_block *block = &state->block;
    const int64_t used = call->used;
    ef_gating gating = {.gate = ef_part(block, EF_GATED_GATE),
                        .value = ef_part(block, EF_GATED_VALUE),
                        .activation = layer->activation};
    take_scratch(state, &gating);

    const int64_t used_by_gradients = call->used;
    ef_matrix dy = ef_part(block, EF_GATED_Y);
    if (block->extents.rows > 0 && layer->width > 0 &&
        (passes_gate(layer) || needs_hidden(layer))) {
        if (projects(layer) && layer->outputs > 0)
            dy = ef_usable_operand(call, dy, (ef_extents){1, block->extents.rows, layer->outputs},
                                   state->dtype);
        if (!ef_present(gating.gate)) {
            gating.gate = ef_take_matrix(call, block->extents, state->dtype);
            gating.value = ef_take_matrix(call, block->extents, state->dtype);
            ef_gate_block(call, layer, block, gating.gate, gating.value, (ef_matrix){0});
        }
        pass_gate(state, dy, &gating);
    }
    reach_parameters(state, EF_DOWN, gating.hidden, dy);
    call->used = used_by_gradients;

    reach_parameters(state, EF_GATE, ef_part(block, EF_GATED_X), gating.dgate);
    reach_parameters(state, EF_VALUE, ef_part(block, EF_GATED_X), gating.dvalue);
    reach_x(state, &gating);
    call->used = used;
}

/* A matrix in the workspace like the gradient in `slot`, and dense along the same axis. */
static ef_matrix take_total(ef_call *call, const ef_gated *layer, int slot) {
    const ef_tensor *tensor = layer->operands[slot].tensor;
    const int64_t rows = tensor->rank == 2 ? tensor->shape[0] : 1,
                  columns = tensor->shape[tensor->rank - 1];
    if (ef_gated_parameter(layer, slot).row_stride == 1)
        return ef_transposed(
            ef_take_matrix(call, (ef_extents){1, columns, rows}, layer->space.arithmetic));
    return ef_take_matrix(call, (ef_extents){1, rows, columns}, layer->space.arithmetic);
}

static void plan_backward(ef_call *call, const void *problem) {
    const ef_gated *layer = problem;
    pass state = {call, layer, .dtype = ef_gated_scratch_dtype(call, layer)};
    const int matrices =
        2 * passes_gate(layer) + needs_hidden(layer) + 2 * !ef_gated_has(layer, EF_GATED_GATE);
    state.block = ef_first_gated_block(call, layer, matrices * ef_element_size(state.dtype));

    /* Every block adds to every parameter's gradient, as if to a view that never moves. With no
     * rows there is one empty block, whose sums are zeros. */
    const ef_view still = {0};
    const bool empty = !state.block.valid, alone = empty || ef_is_last_visit(&state.block, &still);
    if (empty) state.block.extents = (ef_extents){1, 0, layer->width};
    for (int slot = EF_GATED_DWEIGHTS; slot < EF_GATED_SLOTS; slot++) {
        ef_share *share = &state.shares[slot];
        share->target = ef_gated_parameter(layer, slot);
        share->add = ef_adds(&layer->operands[slot]);
        if (!alone && ef_present(share->target) && share->target.dtype != layer->space.arithmetic)
            share->total = take_total(call, layer, slot);
    }
    do {
        for (int slot = EF_GATED_DWEIGHTS; slot < EF_GATED_SLOTS; slot++) {
            state.shares[slot].first = ef_is_first_visit(&state.block, &still);
            state.shares[slot].last = alone || ef_is_last_visit(&state.block, &still);
        }
        run_block(&state);
        ef_next_block(call, &state.block);
    } while (!alone && state.block.valid);
}

/* The gradients that both entry points have. */
#define GRADIENTS(args)                                                                            \
    [EF_GATED_DX] = ef_gradient_operand("dx", (args).dx, "MK", 0),                                 \
    [EF_GATED_DWEIGHTS] = ef_gradient_operand("dgate_weight", (args).dgate_weight, "NK", 0),       \
    ef_gradient_operand("dvalue_weight", (args).dvalue_weight, "NK", 0),                           \
    [EF_GATED_DBIASES] = ef_gradient_operand("dgate_bias", (args).dgate_bias, "N", 0),             \
    ef_gradient_operand("dvalue_bias", (args).dvalue_bias, "N", 0)

ef_status ef_gated_mlp_backward(const ef_gated_mlp_backward_args *given, const ef_exec *exec) {
    ef_call call;
    ef_gated_mlp_backward_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_check_reserved(&call, args.reserved);
    const ef_operand operands[EF_GATED_SLOTS] = {
        EF_GATED_OPERANDS(args, 0),
        GRADIENTS(args),
        [EF_GATED_Y] = {"dy", args.dy, "MP", EF_REQUIRED},
        [EF_GATED_WEIGHTS +
            EF_DOWN] = {"down_weight", args.down_weight, "PN", EF_REQUIRED | EF_DEFINES},
        [EF_GATED_DWEIGHTS + EF_DOWN] =
            ef_gradient_operand("ddown_weight", args.ddown_weight, "PN", 0),
        [EF_GATED_DBIASES + EF_DOWN] = ef_gradient_operand("ddown_bias", args.ddown_bias, "P", 0),
    };
    return ef_run_gated(&call, operands, args.activation, plan_backward);
}

ef_status ef_linear_glu_backward(const ef_linear_glu_backward_args *given, const ef_exec *exec) {
    ef_call call;
    ef_linear_glu_backward_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_check_reserved(&call, args.reserved);
    const ef_operand operands[EF_GATED_SLOTS] = {
        EF_GATED_OPERANDS(args, 0),
        GRADIENTS(args), [EF_GATED_Y] = {"dy", args.dy, "MN", EF_REQUIRED}};
    return ef_run_gated(&call, operands, args.activation, plan_backward);
}
