/* ef_experts: sort, gather x, the gate's GEMM, the down GEMM, and each token's weighted sum. */
#include <string.h>

#include "ops/experts/experts.h"
#include "ops/gemm.h"

static bool try_fused_gate(const ef_mixture_pass *pass, ef_matrix x, ef_matrix hidden) {
    const ef_mixture *mixture = pass->mixture;
    const ef_mixture_part *gate = &mixture->parts[0];
    ef_mixture_part value = mixture->parts[1];
    if (mixture->args.joining == EF_HALVES) {
        value.weight = ef_matrix_at(gate->weight, 0, mixture->width, 0);
        value.bias = ef_matrix_at(gate->bias, 0, 0, mixture->width);
    }
    if (!ef_has_plain_gate(mixture) || !ef_present(value.weight)) return false;
    const ef_gating gating = {gate->bias, value.bias,
                              pass->z,    ef_values_in(mixture, pass->z),
                              hidden,     .activation = mixture->rule.activation};
    ef_gemm gemm = ef_gemm_by_expert(pass, x, gate->weight, mixture->width, mixture->features);
    gemm.fusion = EF_FUSE_GATE;
    gemm.gating = &gating;
    gemm.second_b = value.weight;
    return ef_try_grouped_gemm(pass->call, &gemm);
}

static void gate_in_pass(const ef_mixture_pass *pass, ef_matrix x, ef_matrix hidden) {
    const ef_mixture *mixture = pass->mixture;
    const ef_matrix z =
        mixture->saves ? pass->z : ef_take_sorted(pass, mixture->z_columns, mixture->z_dtype);
    for (int i = 0; i < mixture->part_count; i++) {
        const ef_mixture_part *part = &mixture->parts[i];
        ef_gemm gemm = ef_gemm_by_expert(pass, x, part->weight, part->columns, mixture->features);
        ef_add_op(&gemm.epilogue, EF_OP_ADD, part->bias);
        gemm.epilogue.y = ef_matrix_at(z, 0, 0, part->first_column);
        ef_try_grouped_gemm(pass->call, &gemm);
    }
    ef_expert_gate gate = ef_gate_of(pass, z);
    gate.hidden = hidden;
    pass->call->backend->expert_gate(pass->call, &gate);
}

static void plan_forward(ef_call *call, const void *problem) {
    const ef_mixture *mixture = problem;
    const ef_matrix y = ef_matrix_of(mixture->args.y);
    ef_mixture_pass pass;
    if (!ef_start_mixture(&pass, call, mixture)) return;
    if (pass.routing.rows == 0) {
        ef_copy(call, (ef_extents){1, mixture->tokens, mixture->features}, (ef_matrix){0}, y);
        return;
    }

    /* The experts' results take the place of their inputs. */
    const ef_matrix rows = ef_take_sorted(&pass, mixture->features, pass.dtype);
    const ef_matrix hidden = ef_take_sorted(&pass, mixture->width, pass.dtype);
    const int64_t used = call->used;
    ef_gather_tokens(&pass, mixture->args.x, rows);
    if (!try_fused_gate(&pass, rows, hidden)) gate_in_pass(&pass, rows, hidden);
    call->used = used;

    ef_gemm down =
        ef_gemm_by_expert(&pass, hidden, mixture->down_weight, mixture->features, mixture->width);
    ef_add_op(&down.epilogue, EF_OP_ADD, mixture->down_bias);
    down.epilogue.y = rows;
    ef_try_grouped_gemm(call, &down);
    ef_combine_tokens(&pass, rows, mixture->args.weights, (ef_target){y, false});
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
