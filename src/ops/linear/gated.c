/* ef_linear_glu and ef_gated_mlp. */
#include "ops/linear/gated.h"

/* The shape must be the leading extents of x, if the operand has rows, and then these. */
static bool check_shape(ef_call *call, const ef_gated *layer, int slot, int count, int64_t first,
                        int64_t second) {
    const ef_tensor *x = layer->operands[EF_GATED_X].tensor;
    if (!ef_gated_has(layer, slot)) return true;
    int64_t shape[EF_MAX_RANK], rank = 0;
    for (; slot < EF_GATED_ROW_SLOTS && rank < x->rank - 1; rank++) shape[rank] = x->shape[rank];
    shape[rank++] = first;
    if (count == 2) shape[rank++] = second;
    return ef_check_shape(call, &layer->operands[slot], rank, shape);
}

static bool check_shapes(ef_call *call, ef_gated *layer) {
    const ef_tensor *x = layer->operands[EF_GATED_X].tensor;
    const ef_tensor *gate = layer->operands[EF_GATED_WEIGHTS + EF_GATE].tensor;
    const ef_tensor *down = layer->operands[EF_GATED_WEIGHTS + EF_DOWN].tensor;
    if (!ef_require(call, x->rank >= 2, "x needs a rank of 2 or more") ||
        !ef_require(call, gate->rank == 2, "gate_weight needs a rank of 2") ||
        !ef_require(call, !down || down->rank == 2, "down_weight needs a rank of 2"))
        return false;
    layer->inputs = x->shape[x->rank - 1];
    layer->width = gate->shape[0];
    layer->outputs = down ? down->shape[0] : layer->width;

    bool fits = true;
    for (int which = EF_GATE; which <= EF_DOWN; which++) {
        const int64_t outputs = which == EF_DOWN ? layer->outputs : layer->width;
        const int64_t inputs = which == EF_DOWN ? layer->width : layer->inputs;
        fits = fits && check_shape(call, layer, EF_GATED_WEIGHTS + which, 2, outputs, inputs) &&
               check_shape(call, layer, EF_GATED_DWEIGHTS + which, 2, outputs, inputs) &&
               check_shape(call, layer, EF_GATED_BIASES + which, 1, outputs, 0) &&
               check_shape(call, layer, EF_GATED_DBIASES + which, 1, outputs, 0);
    }
    return fits && check_shape(call, layer, EF_GATED_DX, 1, layer->inputs, 0) &&
           check_shape(call, layer, EF_GATED_GATE, 1, layer->width, 0) &&
           check_shape(call, layer, EF_GATED_VALUE, 1, layer->width, 0) &&
           check_shape(call, layer, EF_GATED_Y, 1, layer->outputs, 0);
}

/* The operands differ in width, so the space's columns stand for the last axis of each. */
static bool make_space(ef_call *call, ef_gated *layer) {
    ef_space *space = &layer->space;
    const ef_tensor *x = layer->operands[EF_GATED_X].tensor;
    space->rank = (int)ef_max(x->rank + 1, EF_AXIS_BATCH + 1);
    space->view_count = EF_GATED_ROW_SLOTS;
    int64_t hidden_bytes = ef_times(layer->width, sizeof(double));
    for (int axis = 0; axis < space->rank; axis++) {
        space->extents[axis] =
            axis >= EF_AXIS_ROWS && axis <= x->rank ? x->shape[x->rank - axis] : 1;
        hidden_bytes = ef_times(hidden_bytes, space->extents[axis]);
    }
    space->extents[EF_AXIS_COLUMNS] = layer->width;

    for (int slot = 0; slot < EF_GATED_ROW_SLOTS; slot++) {
        const ef_tensor *tensor = layer->operands[slot].tensor;
        ef_view *view = &space->views[slot];
        *view = (ef_view){.form = EF_FORM_MN};
        if (!tensor) continue;
        view->data = ef_data_of(tensor);
        view->dtype = tensor->dtype;
        for (int64_t own = 0; own < tensor->rank; own++)
            if (tensor->shape[own] > 1) view->strides[tensor->rank - own] = tensor->strides[own];
    }
    ef_fold(space, false);
    return ef_require(call, hidden_bytes <= EF_MAX_BYTES,
                      "the hidden layer's byte count overflows");
}

bool ef_bind_gated(ef_call *call, ef_gated *layer, int32_t reserved) {
    if (!ef_check_reserved(call, reserved) ||
        !ef_check_activation(call, "activation", layer->activation) ||
        !ef_require(call, ef_gated_has(layer, EF_GATED_GATE) == ef_gated_has(layer, EF_GATED_VALUE),
                    "give both gate and value, or neither"))
        return false;
    layer->space.arithmetic = ef_check_operands(call, layer->operands, EF_GATED_SLOTS);
    return layer->space.arithmetic && ef_check_unmixed_f64(call, layer->operands, EF_GATED_SLOTS) &&
           check_shapes(call, layer) && make_space(call, layer);
}

ef_matrix ef_gated_parameter(const ef_gated *layer, int slot) {
    const ef_tensor *tensor = layer->operands[slot].tensor;
    if (!tensor) return (ef_matrix){0};
    const int64_t last = tensor->rank - 1;
    return (ef_matrix){.data = ef_data_of(tensor),
                       .row_stride = last > 0 && tensor->shape[0] > 1 ? tensor->strides[0] : 0,
                       .column_stride = tensor->shape[last] > 1 ? tensor->strides[last] : 0,
                       .dtype = tensor->dtype};
}

ef_dtype ef_gated_scratch_dtype(const ef_call *call, const ef_gated *layer) {
    if (!call->backend->multiplies_narrow) return layer->space.arithmetic;
    const ef_dtype dtype = layer->operands[EF_GATED_X].tensor->dtype;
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

/* Two GEMMs. The first leaves the value unrounded, and the second gates it in its epilogue. */
static void gate_in_two(ef_call *call, const ef_gemm *whole, ef_dtype arithmetic) {
    const ef_gating *gating = whole->gating;
    const bool gates = ef_present(gating->hidden);
    const ef_extents step =
        gates ? ef_fitting_block(whole->extents, ef_element_size(arithmetic), call->block_bytes)
              : whole->extents;
    const ef_matrix value = gates ? ef_take_matrix(call, step, arithmetic) : gating->value;

    ef_gemm first = {.extents = whole->extents,
                     .k = whole->k,
                     .a = whole->a,
                     .b = whole->second_b,
                     .epilogue.scale = 1};
    ef_gemm second = first;
    ef_add_op(&first.epilogue, EF_OP_ADD, gating->value_bias);
    second.b = whole->b;
    second.epilogue.y = gates ? gating->hidden : gating->gate;
    ef_add_op(&second.epilogue, EF_OP_ADD, gating->gate_bias);
    if (gates) {
        ef_add_op(&first.epilogue, EF_OP_STORE, gating->value);
        ef_add_op(&second.epilogue, EF_OP_STORE, gating->gate);
        ef_add_activation(&second.epilogue, EF_OP_ACTIVATE, gating->activation, (ef_matrix){0});
    }

    for (int64_t row = 0; row < whole->extents.rows;
         row = ef_next_start(call, row, step.rows, whole->extents.rows, EF_ALIGNMENT_PERIOD)) {
        ef_gemm block = ef_gemm_rows(&first, 0, row, step);
        block.epilogue.y = value;
        ef_run_gemm(call, &block);
        block = ef_gemm_rows(&second, 0, row, step);
        if (gates) ef_add_op(&block.epilogue, EF_OP_MULTIPLY, value);
        ef_run_gemm(call, &block);
    }
}

void ef_gate_block(ef_call *call, const ef_gated *layer, const ef_block *block, ef_matrix gate,
                   ef_matrix value, ef_matrix hidden) {
    if (block->extents.rows == 0 || layer->width == 0) return;
    const ef_gating gating = {.gate_bias = ef_gated_parameter(layer, EF_GATED_BIASES + EF_GATE),
                              .value_bias = ef_gated_parameter(layer, EF_GATED_BIASES + EF_VALUE),
                              .gate = gate,
                              .value = value,
                              .hidden = hidden,
                              .activation = layer->activation};
    const ef_gemm gemm = {.extents = block->extents,
                          .k = layer->inputs,
                          .a = ef_part(block, EF_GATED_X),
                          .b = ef_gated_parameter(layer, EF_GATED_WEIGHTS + EF_GATE),
                          .second_b = ef_gated_parameter(layer, EF_GATED_WEIGHTS + EF_VALUE),
                          .fusion = EF_FUSE_GATE,
                          .gating = &gating};
    const int64_t used = call->used;
    if (!ef_try_gated_gemm(call, &gemm)) gate_in_two(call, &gemm, layer->space.arithmetic);
    call->used = used;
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
                        .epilogue = {.scale = 1, .y = y}};
        ef_add_op(&down.epilogue, EF_OP_ADD, ef_gated_parameter(layer, EF_GATED_BIASES + EF_DOWN));
        ef_run_gemm(call, &down);
    }
}

static ef_status run_forward(ef_call *call, const ef_gated_mlp_args *args, uint32_t down_flags) {
    ef_gated layer = {
        .activation = args->activation,
        .operands = {
            [EF_GATED_X] = {"x", args->x, .flags = EF_REQUIRED},
            [EF_GATED_GATE] = {"gate", args->gate, .flags = EF_OUTPUT},
            [EF_GATED_VALUE] = {"value", args->value, .flags = EF_OUTPUT},
            [EF_GATED_Y] = {"y", args->y, .flags = EF_REQUIRED | EF_OUTPUT},
            [EF_GATED_WEIGHTS] = {"gate_weight", args->gate_weight, .flags = EF_REQUIRED},
            {"value_weight", args->value_weight, .flags = EF_REQUIRED},
            {"down_weight", args->down_weight, .flags = down_flags},
            [EF_GATED_BIASES] = {"gate_bias", args->gate_bias, .flags = 0},
            {"value_bias", args->value_bias, .flags = 0},
            {"down_bias", args->down_bias, .flags = 0},
        }};
    if (!ef_bind_gated(call, &layer, args->reserved)) return call->status;
    return ef_run(call, plan_forward, &layer);
}

ef_status ef_gated_mlp(const ef_gated_mlp_args *given, const ef_exec *exec) {
    ef_call call;
    ef_gated_mlp_args args;
    if (!ef_begin(&call, __func__, exec) || !ef_import(&call, "args", given, &args, sizeof args))
        return call.status;
    return run_forward(&call, &args, EF_REQUIRED);
}

ef_status ef_linear_glu(const ef_linear_glu_args *given, const ef_exec *exec) {
    ef_call call;
    ef_linear_glu_args args;
    if (!ef_begin(&call, __func__, exec) || !ef_import(&call, "args", given, &args, sizeof args))
        return call.status;
    const ef_gated_mlp_args without_down = {.x = args.x,
                                            .gate_weight = args.gate_weight,
                                            .value_weight = args.value_weight,
                                            .gate_bias = args.gate_bias,
                                            .value_bias = args.value_bias,
                                            .y = args.y,
                                            .gate = args.gate,
                                            .value = args.value,
                                            .activation = args.activation,
                                            .reserved = args.reserved};
    return run_forward(&call, &without_down, 0);
}
