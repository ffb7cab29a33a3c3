/* ef_linear and its backward. With a = activation(z), u = a op d0 and v = u op d1, the result is
 * y = final_activation(v). */
#include "ops/linear/layer.h"

/* The options that the two argument structs share. */
typedef struct formula {
    ef_activation activation, final_activation;
    ef_combine d0_combine, d1_combine;
} formula;

static void check_formula(ef_call *call, const formula *options) {
    ef_check_activation(call, "activation", options->activation);
    ef_check_activation(call, "final_activation", options->final_activation);
    const ef_combine combines[] = {options->d0_combine, options->d1_combine};
    for (int i = 0; i < 2; i++)
        if (combines[i] != EF_COMBINE_ADD && combines[i] != EF_COMBINE_MULTIPLY)
            ef_refuse(call, "d%d_combine is %d; it must be EF_COMBINE_ADD or EF_COMBINE_MULTIPLY",
                      i, combines[i]);
}

typedef enum stage { STAGE_A, STAGE_U, STAGE_V } stage;

/* The ops from z to a, u or v. */
static void add_stages(ef_epilogue *epilogue, const formula *options, const ef_block *block,
                       stage last) {
    ef_add_activation(epilogue, EF_OP_ACTIVATE, options->activation, (ef_matrix){0});
    if (last >= STAGE_U)
        ef_add_op(epilogue, options->d0_combine == EF_COMBINE_ADD ? EF_OP_ADD : EF_OP_MULTIPLY,
                  ef_part(block, EF_D0));
    if (last >= STAGE_V)
        ef_add_op(epilogue, options->d1_combine == EF_COMBINE_ADD ? EF_OP_ADD : EF_OP_MULTIPLY,
                  ef_part(block, EF_D1));
}

static void describe_linear(const ef_pass *pass, ef_gemm *gemm) {
    const formula *options = pass->layer->options;
    const ef_block *block = &pass->block;
    ef_epilogue *epilogue = &gemm->epilogue;
    ef_add_op(epilogue, EF_OP_STORE, ef_part(block, EF_PRODUCT));
    ef_add_op(epilogue, EF_OP_ADD, ef_part(block, EF_BIAS));
    ef_add_op(epilogue, EF_OP_STORE, ef_part(block, EF_PREACTIVATION));
    add_stages(epilogue, options, block, STAGE_V);
    ef_add_activation(epilogue, EF_OP_ACTIVATE, options->final_activation, (ef_matrix){0});
}

/* Checks an adapter beside the layer's other operands. Null after a failure. */
static const ef_projections *read_adapter(ef_call *call, const ef_operand *operands, int count,
                                          const ef_projection *given,
                                          const ef_tensor *dropout_state, ef_projections *adapter) {
    static const ef_projection_names names = EF_PROJECTION_NAMES("", "");
    ef_table table;
    table.count = adapter->count = 0;
    for (int slot = 0; slot < count; slot++)
        if (slot != EF_WEIGHT && slot != EF_DWEIGHT)
            ef_list(&table, (ef_operand){operands[slot].name, operands[slot].tensor,
                                         slot == EF_X ? "MK" : NULL,
                                         operands[slot].flags | (slot == EF_X ? EF_REQUIRED : 0)});
    ef_list_projection(call, &table, adapter, &names, given, 1, true);
    ef_list(&table, ef_dropout_operand(dropout_state));
    ef_named_axes named;
    if (!ef_bind_named(call, table.operands, table.count, &named)) return NULL;
    ef_check_unmixed_f64(call, table.operands, table.count);
    ef_check_projections(call, adapter, ef_flat_extents(operands[EF_X].tensor), dropout_state);
    return call->status == EF_OK ? adapter : NULL;
}

ef_status ef_linear(const ef_linear_args *given, const ef_exec *exec) {
    ef_call call;
    ef_linear_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    const formula options = {args.activation, args.final_activation, args.d0_combine,
                             args.d1_combine};
    check_formula(&call, &options);
    ef_operand operands[EF_FORWARD_SLOTS] = {
        EF_LAYER_INPUTS(args, EF_REQUIRED),
        [EF_D0] = {"d0", args.d0, "MN", EF_BROADCASTS | EF_IN_PLACE},
        [EF_D1] = {"d1", args.d1, "MN", EF_BROADCASTS | EF_IN_PLACE},
        [EF_Y] = {"y", args.y, "MN", EF_REQUIRED | EF_OUTPUT | EF_IN_PLACE},
        [EF_PRODUCT] = {"product", args.product, "MN", EF_OUTPUT},
        [EF_PREACTIVATION] = {"preactivation", args.preactivation, "MN", EF_OUTPUT},
    };
    ef_layer layer = {operands, args.scale, &options, .describe = describe_linear};
    ef_projections adapter;
    if (args.lora_a || args.lora_b) {
        const ef_projection projection = {sizeof projection,
                                          args.weight,
                                          .lora_a = args.lora_a,
                                          .lora_b = args.lora_b,
                                          .lora_scale = args.lora_scale,
                                          .lora_dropout = args.lora_dropout};
        layer.adapter = read_adapter(&call, operands, EF_FORWARD_SLOTS, &projection,
                                     args.dropout_state, &adapter);
    }
    return ef_run_forward(&call, &layer);
}

/* Whether any gradient that is wanted depends on z. */
static bool needs_z(const formula *options, bool wants_dz, bool wants_dd0, bool wants_dd1) {
    return options->final_activation != EF_IDENTITY ||
           (wants_dz && options->activation != EF_IDENTITY) ||
           (wants_dd0 && options->d0_combine == EF_COMBINE_MULTIPLY) ||
           (wants_dd1 && options->d1_combine == EF_COMBINE_MULTIPLY);
}

/* What d0 or d1 multiplies the gradient that passes it by: nothing if it was added. */
static ef_matrix factor(const ef_block *block, int slot, ef_combine combine) {
    return combine == EF_COMBINE_MULTIPLY ? ef_part(block, slot) : (ef_matrix){0};
}

/* The gradient of d0 or d1: dv, times `partner` (the stage it was multiplied by, if it was), times
 * the factor that came after it. */
static void deposit_operand(ef_pass *pass, int slot, ef_combine combine, stage partner, ef_matrix z,
                            ef_matrix dv, ef_matrix later_factor) {
    if (!ef_has(pass, slot)) return;
    ef_map map = {.source = dv};
    if (combine == EF_COMBINE_MULTIPLY) {
        map.source = z;
        add_stages(&map.epilogue, pass->layer->options, &pass->block, partner);
        ef_add_op(&map.epilogue, EF_OP_MULTIPLY, dv);
    }
    ef_add_op(&map.epilogue, EF_OP_MULTIPLY, later_factor);

    const int64_t used = pass->call->used;
    const bool is_dv = map.epilogue.op_count == 0;
    ef_deposit(pass, slot, is_dv ? dv : ef_map_to_scratch(pass, &map, pass->space->arithmetic), 1);
    pass->call->used = used;
}

static ef_matrix derive_linear(ef_pass *pass) {
    const formula *options = pass->layer->options;
    const ef_block *block = &pass->block;
    const bool wants_dz = pass->layer->adapter || ef_has(pass, EF_DX) || ef_has(pass, EF_DWEIGHT) ||
                          ef_has(pass, EF_DBIAS);

    ef_matrix z = ef_part(block, EF_PREACTIVATION);
    if (!ef_present(z) && needs_z(options, wants_dz, ef_has(pass, EF_DD0), ef_has(pass, EF_DD1)))
        z = ef_recompute_logits(pass);

    ef_matrix dv = ef_part(block, EF_DY);
    if (options->final_activation != EF_IDENTITY) {
        ef_map map = {.source = z};
        add_stages(&map.epilogue, options, block, STAGE_V);
        const ef_matrix v = ef_map_to_scratch(pass, &map, pass->space->arithmetic);
        map.source = dv;
        map.epilogue.op_count = 0;
        ef_add_activation(&map.epilogue, EF_OP_SLOPE, options->final_activation, v);
        pass->call->backend->map(pass->call, &map);
        dv = v;
    }

    const ef_matrix d1_factor = factor(block, EF_D1, options->d1_combine);
    deposit_operand(pass, EF_DD1, options->d1_combine, STAGE_U, z, dv, (ef_matrix){0});
    deposit_operand(pass, EF_DD0, options->d0_combine, STAGE_A, z, dv, d1_factor);
    if (!wants_dz) return dv;

    ef_map map = {.source = dv};
    ef_add_op(&map.epilogue, EF_OP_MULTIPLY, d1_factor);
    ef_add_op(&map.epilogue, EF_OP_MULTIPLY, factor(block, EF_D0, options->d0_combine));
    ef_add_activation(&map.epilogue, EF_OP_SLOPE, options->activation, z);
    return map.epilogue.op_count > 0 ? ef_map_to_scratch(pass, &map, pass->dz_dtype) : dv;
}

/* An operand that was only added can be left out, unless what came after it needs the sum. */
static void check_backward_inputs(ef_call *call, const ef_linear_backward_args *args) {
    const bool has_final = args->final_activation != EF_IDENTITY;
    const bool needs_d0 = has_final || args->d0_combine == EF_COMBINE_MULTIPLY ||
                          (args->dd1.tensor && args->d1_combine == EF_COMBINE_MULTIPLY);
    const bool needs_d1 = has_final || args->d1_combine == EF_COMBINE_MULTIPLY;
    ef_check_reserved(call, args->reserved);
    ef_check_activation(call, "x_activation", args->x_activation);
    ef_require(call, args->x_activation == EF_IDENTITY || args->x_preactivation,
               "x_preactivation is null, but x_activation needs it");
    ef_require(call, args->d0 || !args->dd0.tensor || !needs_d0, "dd0 is wanted, but d0 is null");
    ef_require(call, args->d1 || !args->dd1.tensor || !needs_d1, "dd1 is wanted, but d1 is null");
}

ef_status ef_linear_backward(const ef_linear_backward_args *given, const ef_exec *exec) {
    ef_call call;
    ef_linear_backward_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    const formula options = {args.activation, args.final_activation, args.d0_combine,
                             args.d1_combine};
    check_formula(&call, &options);
    check_backward_inputs(&call, &args);

    const bool adapts = args.lora_a || args.lora_b || args.dlora_a.tensor || args.dlora_b.tensor;
    ef_require(&call, !adapts || args.x_activation == EF_IDENTITY,
               "x_activation cannot be given with lora_a");
    const bool wants_dz = adapts || args.dx.tensor || args.dweight.tensor || args.dbias.tensor;
    const bool recomputes =
        !args.preactivation && needs_z(&options, wants_dz, args.dd0.tensor, args.dd1.tensor);
    const bool has_factor = (args.d0 && args.d0_combine == EF_COMBINE_MULTIPLY) ||
                            (args.d1 && args.d1_combine == EF_COMBINE_MULTIPLY);
    const bool has_final = args.final_activation != EF_IDENTITY;

    ef_operand operands[EF_BACKWARD_SLOTS] = {
        EF_LAYER_INPUTS(args, recomputes ? EF_REQUIRED : 0),
        EF_LAYER_GRADIENTS(args),
        [EF_D0] = {"d0", args.d0, "MN", EF_BROADCASTS},
        [EF_D1] = {"d1", args.d1, "MN", EF_BROADCASTS},
        [EF_PREACTIVATION] = {"preactivation", args.preactivation, "MN", 0},
        [EF_DY] = {"dy", args.dy, "MN", EF_REQUIRED},
        [EF_X_PREACTIVATION] = {"x_preactivation", args.x_preactivation, "MK", EF_FACTOR},
        [EF_DD0] = ef_gradient_operand("dd0", args.dd0, "MN", EF_BROADCASTS),
        [EF_DD1] = ef_gradient_operand("dd1", args.dd1, "MN", EF_BROADCASTS),
    };
    ef_layer layer = {.operands = operands,
                      .scale = args.scale,
                      .options = &options,
                      .derive = derive_linear,
                      .x_activation = args.x_activation,
                      .recomputes = recomputes,
                      .dz_is_dy = !has_factor && !has_final && args.activation == EF_IDENTITY,
                      .scratch_matrices = recomputes + has_final + has_factor};
    ef_projections adapter;
    if (adapts) {
        const ef_projection projection = {.size = sizeof projection,
                                          .weight = args.weight,
                                          .lora_a = args.lora_a,
                                          .lora_b = args.lora_b,
                                          .dweight = args.dweight,
                                          .dlora_a = args.dlora_a,
                                          .dlora_b = args.dlora_b,
                                          .lora_scale = args.lora_scale,
                                          .lora_dropout = args.lora_dropout};
        layer.adapter = read_adapter(&call, operands, EF_BACKWARD_SLOTS, &projection,
                                     args.dropout_state, &adapter);
    }
    return ef_run_backward(&call, &layer);
}
