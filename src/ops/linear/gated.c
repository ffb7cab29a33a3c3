/* ef_linear_glu and ef_gated_mlp. */
#include "ops/linear/gated.h"

ef_status ef_run_gated(ef_call *call, const ef_operand *operands, ef_activation activation,
                       ef_plan *plan) {
    const ef_tensor *x = operands[EF_GATED_X].tensor;
    ef_check_activation(call, "activation", activation);
    ef_require(call, !x || x->rank >= 2, "x needs a rank of 2 or more");
    ef_require(call, !operands[EF_GATED_GATE].tensor == !operands[EF_GATED_VALUE].tensor,
               "give both gate and value, or neither");
    ef_named_axes named;
    ef_gated layer;
    if (!ef_bind_named(call, operands, EF_GATED_SLOTS, &named) ||
        !ef_check_unmixed_f64(call, operands, EF_GATED_SLOTS) ||
        !ef_lay_out(call, operands, EF_GATED_ROW_SLOTS, &named, named.extents['N'], &layer.space))
        return call->status;
    layer.operands = operands;
    layer.activation = activation;
    layer.inputs = named.extents['K'];
    layer.width = named.extents['N'];
    layer.outputs = named.extents[named.sources['P'] ? 'P' : 'N'];
    ef_fold(&layer.space, false);
    return ef_run(call, plan, &layer);
}

ef_dtype ef_gated_scratch_dtype(const ef_call *call, const ef_gated *layer) {
    const ef_dtype dtype = layer->operands[EF_GATED_X].tensor->dtype;
    if (!ef_rounds_beside(call, dtype)) return layer->space.arithmetic;
    for (int slot = EF_GATED_WEIGHTS; slot < EF_GATED_BIASES; slot++)
        if (ef_gated_has(layer, slot) && layer->operands[slot].tensor->dtype != dtype)
            return layer->space.arithmetic;
    return dtype;
}

ef_block ef_first_gated_block(const ef_call *call, const ef_gated *layer, int64_t bytes) {
    ef_extents step = {1, layer->space.extents[EF_AXIS_ROWS], layer->width};
    if (bytes > 0 && step.rows > 0) step = ef_fitting_block(step, bytes, call->block_bytes);
    return ef_first_block(&layer->space, step);
}

void ef_gate_block(ef_call *call, const ef_gated *layer, const ef_block *block, ef_matrix gate,
                   ef_matrix value, ef_matrix hidden) {
    const ef_gating gating = {.gate_bias = ef_gated_parameter(layer, EF_GATED_BIASES + EF_GATE),
                              .value_bias = ef_gated_parameter(layer, EF_GATED_BIASES + EF_VALUE),
                              .gate = gate,
                              .value = value,
                              .hidden = hidden,
                              .activation = layer->activation};
    ef_gemm gemm = {.extents = block->extents,
                    .k = layer->inputs,
                    .a = ef_part(block, EF_GATED_X),
                    .b = ef_gated_parameter(layer, EF_GATED_WEIGHTS + EF_GATE),
                    .second_b = ef_gated_parameter(layer, EF_GATED_WEIGHTS + EF_VALUE),
                    .fusion = EF_FUSE_GATE,
                    .gating = &gating};
    ef_run_gemm(call, &gemm);
}

static void plan_forward(ef_call *call, const void *problem) {
    const ef_gated *layer = problem;
    const bool projects = ef_gated_has(layer, EF_GATED_WEIGHTS + EF_DOWN);
    const ef_dtype dtype = ef_gated_scratch_dtype(call, layer);
    ef_block block = ef_first_gated_block(call, layer, projects ? ef_element_size(dtype) : 0);
    const ef_matrix scratch =
        projects && block.valid ? ef_take_matrix(call, block.step, dtype) : (ef_matrix){0};
    for (; block.valid; ef_next_block(call, &block)) {
        const ef_matrix y = ef_part(&block, EF_GATED_Y);
        ef_gate_block(call, layer, &block, ef_part(&block, EF_GATED_GATE),
                      ef_part(&block, EF_GATED_VALUE), projects ? scratch : y);
        if (!projects) continue;
        ef_gemm down = {.extents = {1, block.extents.rows, layer->outputs},
                        .k = layer->width,
                        .a = scratch,
                        .b = ef_gated_parameter(layer, EF_GATED_WEIGHTS + EF_DOWN),
                        .epilogue = ef_into(y)};
        ef_add_op(&down.epilogue, EF_OP_ADD, ef_gated_parameter(layer, EF_GATED_BIASES + EF_DOWN));
        ef_run_gemm(call, &down);
    }
}

ef_status ef_gated_mlp(const ef_gated_mlp_args *given, const ef_exec *exec) {
    ef_call call;
    ef_gated_mlp_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_check_reserved(&call, args.reserved);
    const ef_operand operands[EF_GATED_SLOTS] = {
        EF_GATED_OPERANDS(args, EF_OUTPUT),
        [EF_GATED_Y] = {"y", args.y, "MP", EF_REQUIRED | EF_OUTPUT},
        [EF_GATED_WEIGHTS +
            EF_DOWN] = {"down_weight", args.down_weight, "PN", EF_REQUIRED | EF_DEFINES},
        [EF_GATED_BIASES + EF_DOWN] = {"down_bias", args.down_bias, "P", 0},
    };
    return ef_run_gated(&call, operands, args.activation, plan_forward);
}

ef_status ef_linear_glu(const ef_linear_glu_args *given, const ef_exec *exec) {
    ef_call call;
    ef_linear_glu_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_check_reserved(&call, args.reserved);
    const ef_operand operands[EF_GATED_SLOTS] = {
        EF_GATED_OPERANDS(args, EF_OUTPUT),
        [EF_GATED_Y] = {"y", args.y, "MN", EF_REQUIRED | EF_OUTPUT},
    };
    return ef_run_gated(&call, operands, args.activation, plan_forward);
}
