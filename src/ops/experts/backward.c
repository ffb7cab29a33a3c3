/* The backward of ef_experts. For a pair with the weight s, let g be dy times the down weight. The
 * weight's gradient is then g . hidden, so the experts' results need not be saved. The gate turns
 * s g into dz, and rebuilds s hidden for the down weight's gradient. All else is GEMMs with those.
 */
#include <string.h>

#include "ops/experts/experts.h"
#include "ops/gemm.h"

typedef struct backward {
    ef_mixture mixture;
    ef_gradient dx, dweights, ddown_weight, ddown_bias;
    ef_gradient dpart_weights[2], dpart_biases[2];
} backward;

typedef struct backward_pass {
    ef_mixture_pass base;
    const backward *wanted;
    ef_matrix dz, hidden; /* side by side, since a fused gate gives them one row stride */
    ef_matrix dots;       /* each row's parts of its weight's gradient */
} backward_pass;

static bool wants_part_weights(const backward *wanted) {
    return wanted->dpart_weights[0].tensor || wanted->dpart_weights[1].tensor;
}

static bool wants_part_biases(const backward *wanted) {
    return wanted->dpart_biases[0].tensor || wanted->dpart_biases[1].tensor;
}

/* Each expert's sum over its pairs of left^T right, for a gradient [E, rows, columns]. */
static ef_gemm outer_products(const backward_pass *pass, ef_matrix left, int64_t rows,
                              ef_matrix right, int64_t columns, ef_gradient gradient) {
    const ef_routing *routing = &pass->base.routing;
    ef_gemm gemm = {{routing->groups.count, rows, columns},
                    routing->rows,
                    ef_transposed(left),
                    ef_transposed(right),
                    .groups = &routing->groups,
                    .groups_k = true};
    ef_aim_anew(&gemm.epilogue, (ef_target){ef_experts_matrix(gradient.tensor), gradient.add != 0});
    return gemm;
}

static void sum_outer_products(const backward_pass *pass, ef_matrix left, int64_t rows,
                               ef_matrix right, int64_t columns, ef_gradient gradient) {
    if (!gradient.tensor) return;
    const ef_gemm gemm = outer_products(pass, left, rows, right, columns, gradient);
    ef_try_grouped_gemm(pass->base.call, &gemm);
}

/* A bias is a weight whose input is 1. This gives that input, or else the optional `factors`. */
static ef_matrix take_bias_input(const backward_pass *pass, ef_matrix factors) {
    ef_call *call = pass->base.call;
    const int64_t rows = pass->base.routing.rows;
    const ef_matrix input = ef_take_vector(call, rows, pass->base.dtype);
    ef_map map = {{1, 1, rows}, ef_transposed(factors), ef_into(ef_transposed(input))};
    if (!ef_present(factors)) /* exp(0) */
        map.epilogue.ops[map.epilogue.op_count++] = (ef_epilogue_op){.kind = EF_OP_EXP};
    call->backend->map(call, &map);
    return input;
}

/* Writes dz and any hidden. Gives the columns of dots that it has filled. */
static int64_t pass_gate(const backward_pass *pass, ef_token_rows *dy) {
    ef_call *call = pass->base.call;
    const ef_mixture *mixture = pass->base.mixture;
    ef_expert_gate gate = ef_gate_of(&pass->base, pass->base.z);
    gate.hidden = pass->hidden;
    gate.dgate = ef_gates_in(mixture, pass->dz);
    gate.dvalue = ef_values_in(mixture, pass->dz);
    gate.dots = pass->dots;
    ef_gemm gemm = ef_gemm_by_expert(&pass->base, dy->copy, ef_transposed(mixture->down_weight),
                                     mixture->width, mixture->features);

    if (ef_has_plain_gate(mixture) && mixture->width % 8 == 0) {
        ef_gemm fused = gemm;
        fused.fusion = EF_FUSE_GATE_GRADIENT;
        fused.gating = &(ef_gating){.gate = gate.gate,
                                    .value = gate.value,
                                    .hidden = gate.hidden,
                                    .dgate = gate.dgate,
                                    .dvalue = gate.dvalue,
                                    .activation = gate.rule.activation,
                                    .row_weights = gate.row_weights,
                                    .dots = gate.dots};
        if (ef_multiply_tokens(&pass->base, dy, fused))
            return ef_divide_up(mixture->width, EF_DOT_COLUMNS);
    }
    gemm.epilogue.y = gate.dhidden =
        ef_present(pass->hidden) ? pass->hidden
                                 : ef_take_sorted(&pass->base, mixture->width, pass->base.dtype);
    ef_multiply_tokens(&pass->base, dy, gemm);
    call->backend->expert_gate(call, &gate);
    return 1;
}

/* From so many columns of dots, and dy . down_bias as one more. */
static void reach_weights(const backward_pass *pass, ef_token_rows *dy, int64_t columns) {
    ef_call *call = pass->base.call;
    const ef_mixture *mixture = pass->base.mixture;
    const ef_routing *routing = &pass->base.routing;
    if (ef_present(mixture->down_bias)) {
        ef_gemm gemm =
            ef_gemm_by_expert(&pass->base, dy->copy, mixture->down_bias, 1, mixture->features);
        gemm.epilogue.y = ef_matrix_at(pass->dots, 0, 0, columns++);
        ef_multiply_tokens(&pass->base, dy, gemm);
    }
    const ef_matrix sums = ef_take_sorted(&pass->base, 1, mixture->arithmetic);
    ef_reduce(call, (ef_extents){1, routing->rows, columns}, (ef_extents){1, routing->rows, 1},
              pass->dots, ef_into(sums));

    /* Each pair is a row of its own. */
    const ef_target target = ef_target_of(pass->wanted->dweights);
    const ef_matrix y = target.matrix;
    call->backend->combine(
        call, &(ef_combination){{mixture->tokens, mixture->choices, 1},
                                1,
                                routing->pair_rows,
                                sums,
                                .y = {y.data, y.row_stride, y.column_stride, 1, y.dtype},
                                .add = target.add});
}

/* All that needs the sorted dy. */
static void reach_hidden(const backward_pass *pass, ef_token_rows *dy) {
    ef_call *call = pass->base.call;
    const backward *wanted = pass->wanted;
    const ef_mixture *mixture = &wanted->mixture;
    /* If any GEMM will need a copy, all are faster with it. */
    if (wanted->ddown_bias.tensor || (wanted->ddown_weight.tensor && !call->backend->gathers_k))
        ef_copy_tokens(&pass->base, dy);
    if (ef_present(pass->dz)) {
        const int64_t columns = pass_gate(pass, dy);
        if (wanted->dweights.tensor) reach_weights(pass, dy, columns);
    } else if (ef_present(pass->hidden)) {
        ef_expert_gate gate = ef_gate_of(&pass->base, pass->base.z);
        gate.hidden = pass->hidden;
        call->backend->expert_gate(call, &gate);
    }
    if (wanted->ddown_weight.tensor)
        ef_multiply_tokens(&pass->base, dy,
                           outer_products(pass, dy->copy, mixture->features, pass->hidden,
                                          mixture->width, wanted->ddown_weight));
    if (wanted->ddown_bias.tensor)
        sum_outer_products(pass, take_bias_input(pass, pass->base.routing.row_weights), 1, dy->copy,
                           mixture->features, wanted->ddown_bias);
}

/* `rows` is free for the sorted x. */
static void reach_parts(const backward_pass *pass, ef_matrix rows) {
    const backward *wanted = pass->wanted;
    const ef_mixture *mixture = &wanted->mixture;
    if (wants_part_weights(wanted))
        ef_copy_tokens(&pass->base, &(ef_token_rows){mixture->args.x, .copy = rows});
    const ef_matrix ones =
        wants_part_biases(wanted) ? take_bias_input(pass, (ef_matrix){0}) : (ef_matrix){0};
    for (int i = 0; i < mixture->part_count; i++) {
        const ef_mixture_part *part = &mixture->parts[i];
        const ef_matrix dz = ef_matrix_at(pass->dz, 0, 0, part->first_column);
        sum_outer_products(pass, dz, part->columns, rows, mixture->features,
                           wanted->dpart_weights[i]);
        sum_outer_products(pass, ones, 1, dz, part->columns, wanted->dpart_biases[i]);
    }
}

/* `rows` is free for each pair's share of dx. */
static void reach_x(const backward_pass *pass, ef_matrix rows) {
    ef_call *call = pass->base.call;
    const ef_mixture *mixture = pass->base.mixture;
    const ef_mixture_part *gate = &mixture->parts[0], *value = &mixture->parts[1];
    const ef_gemm_term term = {value->columns, ef_matrix_at(pass->dz, 0, 0, value->first_column),
                               .b = ef_transposed(value->weight)};
    ef_gemm gemm = ef_gemm_by_expert(&pass->base, pass->dz, ef_transposed(gate->weight),
                                     mixture->features, gate->columns);
    gemm.epilogue.y = rows;
    gemm.term_count = mixture->part_count - 1;
    gemm.terms = &term;
    if (!ef_try_grouped_gemm(call, &gemm)) {
        /* Two GEMMs, between which the sums are not rounded. */
        if (rows.dtype != mixture->arithmetic)
            gemm.epilogue.y = ef_take_sorted(&pass->base, mixture->features, mixture->arithmetic);
        gemm.term_count = 0;
        ef_try_grouped_gemm(call, &gemm);
        ef_add_op(&gemm.epilogue, EF_OP_ADD, gemm.epilogue.y);
        gemm.a = term.a;
        gemm.b = term.b;
        ef_try_grouped_gemm(call, &gemm);
    }
    ef_combine_tokens(&pass->base, gemm.epilogue.y, NULL, ef_target_of(pass->wanted->dx));
}

static void take_scratch(backward_pass *pass) {
    const backward *wanted = pass->wanted;
    const ef_mixture *mixture = &wanted->mixture;
    const bool passes_gate = wanted->dx.tensor || wanted->dweights.tensor ||
                             wants_part_weights(wanted) || wants_part_biases(wanted);
    const int64_t dz_columns = passes_gate ? mixture->z_columns : 0;
    const int64_t hidden_columns = wanted->ddown_weight.tensor ? mixture->width : 0;
    const ef_matrix both =
        ef_take_sorted(&pass->base, dz_columns + hidden_columns, pass->base.dtype);
    if (wanted->ddown_weight.tensor) pass->hidden = ef_matrix_at(both, 0, 0, dz_columns);
    if (!passes_gate) return;
    pass->dz = both;
    pass->dots =
        ef_take_sorted(&pass->base, mixture->width / EF_DOT_COLUMNS + 2, mixture->arithmetic);
}

static void plan_backward(ef_call *call, const void *problem) {
    const backward *wanted = problem;
    const ef_mixture *mixture = &wanted->mixture;
    backward_pass pass = {.wanted = wanted};
    if (!ef_start_mixture(&pass.base, call, mixture)) return;
    if (pass.base.routing.rows == 0) {
        ef_clear_gradients(call, mixture->table.operands, mixture->table.count);
        return;
    }
    take_scratch(&pass);
    const ef_matrix rows = ef_take_sorted(&pass.base, mixture->features, pass.base.dtype);
    const int64_t used = call->used;
    reach_hidden(&pass, &(ef_token_rows){mixture->args.y, .copy = rows});
    call->used = used;
    reach_parts(&pass, rows);
    if (wanted->dx.tensor) reach_x(&pass, rows);
}

ef_status ef_experts_backward(const ef_experts_backward_args *given, const ef_exec *exec) {
    ef_call call;
    ef_experts_backward_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_require(&call, args.value_weight || !args.dvalue_weight.tensor,
               "dvalue_weight needs value_weight");
    ef_require(&call, args.value_weight || !args.dvalue_bias.tensor,
               "dvalue_bias needs value_weight");
    backward wanted = {.mixture = {.backward = true, .saves = true},
                       args.dx,
                       args.dweights,
                       args.ddown_weight,
                       args.ddown_bias,
                       {args.dgate_weight, args.dvalue_weight},
                       {args.dgate_bias, args.dvalue_bias}};
    ef_mixture *mixture = &wanted.mixture;
    memcpy(&mixture->args, &args, sizeof mixture->args);
    const ef_operand operands[] = {
        {"dy", args.dy, "TK", EF_REQUIRED},
        ef_gradient_operand("dx", args.dx, "TK", 0),
        ef_gradient_operand("dweights", args.dweights, "TC", 0),
        ef_gradient_operand("dgate_weight", args.dgate_weight, "EWK", 0),
        ef_gradient_operand("dvalue_weight", args.dvalue_weight, "EWK", 0),
        ef_gradient_operand("ddown_weight", args.ddown_weight, "EKN", 0),
        ef_gradient_operand("dgate_bias", args.dgate_bias, "EW", 0),
        ef_gradient_operand("dvalue_bias", args.dvalue_bias, "EW", 0),
        ef_gradient_operand("ddown_bias", args.ddown_bias, "EK", 0),
    };
    for (size_t i = 0; i < sizeof operands / sizeof *operands; i++)
        ef_list(&mixture->table, operands[i]);
    return ef_bind_mixture(&call, mixture) ? ef_run(&call, plan_backward, &wanted) : call.status;
}
