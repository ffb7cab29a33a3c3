/* ef_experts: sort, the gate's GEMM on x's gathered rows, the down GEMM, and each token's weighted
 * sum. A few tokens need no sort. */
#include <string.h>

#include "ops/experts/experts.h"
#include "ops/gemm.h"

/* The gate's weight and bias and the value's, each [E, N, ...], however they are joined. */
typedef struct halves {
    ef_mixture_part gate, value;
} halves;

static halves halves_of(const ef_mixture *mixture, ef_mixture_part gate, ef_mixture_part value) {
    if (mixture->args.joining == EF_SEPARATE) return (halves){gate, value};
    const ef_matrix columns = ef_transposed(gate.weight);
    return (halves){
        {ef_transposed(ef_gates_in(mixture, columns)), .bias = ef_gates_in(mixture, gate.bias)},
        {ef_transposed(ef_values_in(mixture, columns)), .bias = ef_values_in(mixture, gate.bias)}};
}

/* ---- Few tokens ------------------------------------------------------------------------------ */

/* Those kernels read an expert once for every 8 of its pairs, and count columns in 32 bits. */
static bool has_few_tokens(const ef_call *call, const ef_mixture *mixture) {
    enum { MOST_MEAN_PAIRS = 6, MOST_COLUMNS = 1 << 24 };
    const int64_t pairs = mixture->tokens * mixture->choices;
    const int64_t features = mixture->features, width = mixture->width;
    bool is_k_major = mixture->down_weight.column_stride == 1;
    for (int i = 0; i < mixture->part_count; i++)
        is_k_major &= mixture->parts[i].weight.column_stride == 1;
    return call->backend->few_experts && !mixture->saves &&
           ef_element_size(mixture->z_dtype) == 2 && pairs > 0 &&
           pairs <= ef_min(EF_FEW_PAIRS, MOST_MEAN_PAIRS * mixture->experts) && is_k_major &&
           ef_min(features, width) > 0 && ef_max(features, width) <= MOST_COLUMNS &&
           (features | width) % 8 == 0;
}

static void plan_few_tokens(ef_call *call, const ef_mixture *mixture) {
    const ef_dtype dtype = mixture->z_dtype;
    const int64_t tokens = mixture->tokens, experts = mixture->experts;
    const int64_t features = mixture->features, width = mixture->width;
    ef_mixture_part parts[] = {mixture->parts[0], mixture->parts[1]};
    for (int i = 0; i < mixture->part_count; i++)
        parts[i].weight = ef_usable_operand(
            call, parts[i].weight, (ef_extents){experts, parts[i].columns, features}, dtype);
    const halves both = halves_of(mixture, parts[0], parts[1]);
    ef_few_experts problem = {tokens,
                              mixture->choices,
                              experts,
                              features,
                              width,
                              ef_matrix_of(mixture->args.x),
                              ef_matrix_of(mixture->args.indices),
                              ef_matrix_of(mixture->args.weights),
                              ef_matrix_of(mixture->args.y),
                              both.gate.weight,
                              both.value.weight,
                              mixture->down_weight,
                              both.gate.bias,
                              both.value.bias,
                              mixture->down_bias,
                              .rule = mixture->rule};
    const ef_extents of_x = {1, tokens, features};
    if (problem.x.column_stride != 1 || !ef_is_usable(call, &problem.x, of_x, dtype))
        problem.x = ef_copy_of(call, problem.x, of_x, dtype);
    problem.down_weight =
        ef_usable_operand(call, problem.down_weight, (ef_extents){experts, features, width}, dtype);
    problem.hidden = ef_take_matrix(call, (ef_extents){1, tokens * mixture->choices, width}, dtype);
    call->backend->few_experts(call, &problem);
}

/* ---- Sorted pairs ---------------------------------------------------------------------------- */

static bool try_fused_gate(const ef_mixture_pass *pass, ef_token_rows *x, ef_matrix hidden) {
    const ef_mixture *mixture = pass->mixture;
    const halves both = halves_of(mixture, mixture->parts[0], mixture->parts[1]);
    if (!ef_has_plain_gate(mixture) || !ef_present(both.value.weight)) return false;
    const ef_gating gating = {both.gate.bias, both.value.bias,
                              pass->z,        ef_values_in(mixture, pass->z),
                              hidden,         .activation = mixture->rule.activation};
    ef_gemm gemm =
        ef_gemm_by_expert(pass, x->copy, both.gate.weight, mixture->width, mixture->features);
    gemm.fusion = EF_FUSE_GATE;
    gemm.gating = &gating;
    gemm.second_b = both.value.weight;
    return ef_multiply_tokens(pass, x, gemm);
}

static void gate_in_pass(const ef_mixture_pass *pass, ef_token_rows *x, ef_matrix hidden) {
    const ef_mixture *mixture = pass->mixture;
    const ef_matrix z =
        mixture->saves ? pass->z : ef_take_sorted(pass, mixture->z_columns, mixture->z_dtype);
    for (int i = 0; i < mixture->part_count; i++) {
        const ef_mixture_part *part = &mixture->parts[i];
        ef_gemm gemm =
            ef_gemm_by_expert(pass, x->copy, part->weight, part->columns, mixture->features);
        ef_add_op(&gemm.epilogue, EF_OP_ADD, part->bias);
        gemm.epilogue.y = ef_matrix_at(z, 0, 0, part->first_column);
        ef_multiply_tokens(pass, x, gemm);
    }
    ef_expert_gate gate = ef_gate_of(pass, z);
    gate.hidden = hidden;
    pass->call->backend->expert_gate(pass->call, &gate);
}

static void plan_sorted(ef_call *call, const ef_mixture *mixture) {
    const ef_matrix y = ef_matrix_of(mixture->args.y);
    ef_mixture_pass pass;
    if (!ef_start_mixture(&pass, call, mixture)) return;
    if (pass.routing.rows == 0) {
        ef_copy(call, (ef_extents){1, mixture->tokens, mixture->features}, (ef_matrix){0}, y);
        return;
    }

    /* The experts' results take the place of any copy of their inputs. */
    const ef_matrix rows = ef_take_sorted(&pass, mixture->features, pass.dtype);
    const ef_matrix hidden = ef_take_sorted(&pass, mixture->width, pass.dtype);
    const int64_t used = call->used;
    ef_token_rows x = {mixture->args.x, .copy = rows};
    if (!try_fused_gate(&pass, &x, hidden)) gate_in_pass(&pass, &x, hidden);
    call->used = used;

    ef_gemm down =
        ef_gemm_by_expert(&pass, hidden, mixture->down_weight, mixture->features, mixture->width);
    ef_add_op(&down.epilogue, EF_OP_ADD, mixture->down_bias);
    down.epilogue.y = rows;
    ef_try_grouped_gemm(call, &down);
    ef_combine_tokens(&pass, rows, mixture->args.weights, (ef_target){y, false});
}

static void plan_forward(ef_call *call, const void *mixture) {
    (has_few_tokens(call, mixture) ? plan_few_tokens : plan_sorted)(call, mixture);
}

ef_status ef_experts(const ef_experts_args *given, const ef_exec *exec) {
    ef_call call;
    ef_experts_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_check_reserved(&call, args.reserved);
    ef_mixture mixture;
    memcpy(&mixture.args, &args, sizeof mixture.args);
    mixture.backward = false;
    mixture.saves = args.save;
    mixture.table.count = 0;
    ef_list(&mixture.table, (ef_operand){"y", args.y, "TK", EF_REQUIRED | EF_OUTPUT});
    return ef_bind_mixture(&call, &mixture) ? ef_run(&call, plan_forward, &mixture) : call.status;
}
