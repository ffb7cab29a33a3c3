/* ef_norm and its backward. */
#include "ops/rows/norm.h"

ef_listed_norm ef_list_norm(ef_call *call, ef_table *table, const ef_norm_names *names,
                            const ef_norm_layer *given, const char *axis, bool backward) {
    ef_listed_norm norm = {.present = given != NULL};
    ef_norm_layer *layer = &norm.layer;
    if (given) ef_import(call, names->layer, given, layer, sizeof *layer);
    if (!backward) layer->dweight = layer->dbias = (ef_gradient){0};
    norm.epsilon = ef_read_number(call, names->epsilon, layer->epsilon, 1e-5);
    ef_list(table, (ef_operand){names->weight, layer->weight, axis,
                                layer->dweight.tensor ? EF_REQUIRED : 0});
    ef_list(table,
            (ef_operand){names->bias, layer->bias, axis, layer->dbias.tensor ? EF_REQUIRED : 0});
    ef_list(table, ef_gradient_operand(names->dweight, layer->dweight, axis, 0));
    ef_list(table, ef_gradient_operand(names->dbias, layer->dbias, axis, 0));
    return norm;
}

ef_norm_rule ef_rule_of(ef_call *call, const ef_listed_norm *norm) {
    const ef_norm_layer *layer = &norm->layer;
    ef_norm_rule rule = {.epsilon = norm->epsilon,
                         .centered = layer->centered,
                         .unit_offset = layer->unit_offset && layer->weight};
    rule.weight = ef_flat_input(call, layer->weight);
    rule.bias = ef_flat_input(call, layer->bias);
    return rule;
}

ef_norm_sums ef_sums_of(const ef_listed_norm *norm, ef_epilogue room[2]) {
    return (ef_norm_sums){ef_aim_anew(&room[0], ef_target_of(norm->layer.dweight)),
                          ef_aim_anew(&room[1], ef_target_of(norm->layer.dbias))};
}

void ef_differentiate_norm(ef_call *call, const ef_listed_norm *norm, ef_norm_gradient gradient) {
    const int64_t used = call->used;
    ef_epilogue room[2];
    gradient.rule = ef_rule_of(call, norm);
    gradient.sums = ef_sums_of(norm, room);
    call->backend->norm_gradient(call, &gradient);
    call->used = used;
}

/* A checked call, in either direction. */
typedef struct normalization {
    const void *args;
    ef_table table;
    ef_listed_norm norm;
    ef_dropout dropout;
    double scale;
} normalization;

/* The table has the call's own tensors already. */
static ef_status run(ef_call *call, normalization *whole, ef_number scale, double dropout,
                     const ef_tensor *state, ef_plan *plan) {
    ef_table *table = &whole->table;
    ef_named_axes named;
    ef_list(table, ef_dropout_operand(state));
    if (!ef_bind_named(call, table->operands, table->count, &named)) return call->status;
    ef_check_unmixed_f64(call, table->operands, table->count);
    whole->scale = ef_read_number(call, "scale", scale, 1);
    whole->dropout = ef_read_dropout(call, "dropout", dropout, state, 0);
    return ef_run(call, plan, whole);
}

/* ---- Forward --------------------------------------------------------------------------------- */

static void plan_forward(ef_call *call, const void *untyped) {
    const normalization *whole = untyped;
    const ef_norm_args *args = whole->args;
    const ef_extents extents = ef_flat_extents(args->x);
    if (ef_has_none(extents)) return;
    const ef_gradient sum = EF_OVERWRITE(args->sum), y = EF_OVERWRITE(args->y);
    ef_norm_problem problem = {extents.rows, extents.columns, .dropout = whole->dropout,
                               .scale = whole->scale, .residual_after = args->residual_after};
    problem.x = ef_flat_input(call, args->x);
    problem.x_bias = ef_flat_input(call, args->x_bias);
    problem.residual = ef_flat_input(call, args->residual);
    problem.rule = ef_rule_of(call, &whole->norm);
    problem.sum = ef_flat_output(call, sum).matrix;
    problem.y = ef_flat_output(call, y).matrix;
    if (args->residual_after && !args->y) { /* both come after the sum, so neither matters */
        problem.residual = (ef_matrix){0};
        problem.scale = 1;
        problem.residual_after = false;
    }
    call->backend->norm(call, &problem);
    ef_finish_flat(call, sum, (ef_target){problem.sum, false});
    ef_finish_flat(call, y, (ef_target){problem.y, false});
}

ef_status ef_norm(const ef_norm_args *given, const ef_exec *exec) {
    ef_call call;
    ef_norm_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_check_reserved(&call, args.reserved);
    ef_require(&call, args.sum || args.y, "sum and y are both null");
    normalization whole;
    ef_table *table = &whole.table;
    whole.args = &args;
    table->count = 0;
    ef_list(table, (ef_operand){"x", args.x, "MN", EF_REQUIRED | EF_IN_PLACE});
    ef_list(table, (ef_operand){"x_bias", args.x_bias, "N", 0});
    ef_list(table, (ef_operand){"residual", args.residual, "MN", EF_IN_PLACE});
    ef_list(table, (ef_operand){"sum", args.sum, "MN",
                                EF_OUTPUT | (args.residual_after ? 0 : EF_IN_PLACE)});
    ef_list(table, (ef_operand){"y", args.y, "MN", EF_OUTPUT | EF_IN_PLACE});
    whole.norm = ef_list_norm(&call, table, EF_NORM_NAMES("norm"), args.norm, "N", false);
    return run(&call, &whole, args.scale, args.dropout, args.dropout_state, plan_forward);
}

/* ---- Backward -------------------------------------------------------------------------------- */

static void plan_backward(ef_call *call, const void *untyped) {
    const normalization *whole = untyped;
    const ef_norm_backward_args *args = whole->args;
    const ef_extents extents = ef_flat_extents(args->dy ? args->dy : args->dsum);
    if (ef_has_none(extents)) {
        ef_clear_gradients(call, whole->table.operands, whole->table.count);
        return;
    }

    /* Without a dy, nothing reaches the norm or what comes after it. */
    const bool only_drops = args->residual_after && !args->dy;
    const ef_gradient residual = only_drops ? (ef_gradient){0} : args->dresidual;
    const ef_target dx = ef_flat_output(call, args->dx), dresidual = ef_flat_output(call, residual);
    ef_epilogue dx_bias;
    ef_norm_gradient gradient = {.rows = extents.rows,
                                 .columns = extents.columns,
                                 .dx = dx.matrix,
                                 .dresidual = dresidual.matrix,
                                 .dx_bias = ef_aim_anew(&dx_bias, ef_target_of(args->dx_bias)),
                                 .dropout = whole->dropout,
                                 .scale = only_drops ? 1 : whole->scale,
                                 .residual_after = args->residual_after && args->dy,
                                 .add_dx = dx.add,
                                 .add_dresidual = dresidual.add};
    gradient.sum = ef_flat_input(call, args->dy ? args->sum : NULL);
    gradient.dy = ef_flat_input(call, args->dy);
    gradient.dsum = ef_flat_input(call, args->dsum);
    ef_differentiate_norm(call, args->dy ? &whole->norm : &(ef_listed_norm){0}, gradient);
    ef_finish_flat(call, args->dx, dx);
    ef_finish_flat(call, residual, dresidual);
    if (args->dy) return;
    ef_clear_gradient(call, whole->norm.layer.dweight);
    ef_clear_gradient(call, whole->norm.layer.dbias);
    if (only_drops) ef_clear_gradient(call, args->dresidual);
}

ef_status ef_norm_backward(const ef_norm_backward_args *given, const ef_exec *exec) {
    ef_call call;
    ef_norm_backward_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_check_reserved(&call, args.reserved);
    ef_require(&call, args.dy || args.dsum, "dy and dsum are both null");
    normalization whole;
    ef_table *table = &whole.table;
    whole.args = &args;
    table->count = 0;
    ef_list(table, (ef_operand){"sum", args.sum, "MN", args.dy ? EF_REQUIRED : 0});
    ef_list(table, (ef_operand){"dy", args.dy, "MN", EF_IN_PLACE});
    ef_list(table, (ef_operand){"dsum", args.dsum, "MN", EF_IN_PLACE});
    ef_list(table, ef_gradient_operand("dx", args.dx, "MN", EF_IN_PLACE));
    ef_list(table, ef_gradient_operand("dx_bias", args.dx_bias, "N", 0));
    ef_list(table, ef_gradient_operand("dresidual", args.dresidual, "MN", EF_IN_PLACE));
    whole.norm = ef_list_norm(&call, table, EF_NORM_NAMES("norm"), args.norm, "N", true);
    return run(&call, &whole, args.scale, args.dropout, args.dropout_state, plan_backward);
}
