/* The CPU's table: each primitive goes to the f64 kernels or to the best f32 ones. */
#include "backend/backend.h"

#include <stdio.h>
#include <stdlib.h>

#include "cpu/attention_general.h"
#include "cpu/isa.h"
#include "cpu/loss.h"
#include "cpu/lse_check.h"
#include "cpu/pool.h"

static bool enter(ef_call *call) {
    (void)call;
    return true;
}

static void leave(ef_call *call) { (void)call; }

static void describe(ef_call *call, ef_device_info *info) {
    (void)call;
    info->processors = ef_pool_size();
    info->path = EF_PATH_TUNED;
    (void)snprintf(info->isa, sizeof info->isa, "%s", ef_best_kernels()->name);
    ef_name_processor(info->name, sizeof info->name);
    ef_explain_kernels(info->detail, sizeof info->detail);
}

static void *allocate(ef_call *call, size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) ef_fail(call, EF_OUT_OF_MEMORY, "cannot allocate %zu bytes of workspace", bytes);
    return memory;
}

static void release(ef_call *call, void *memory) {
    (void)call;
    free(memory);
}

static const ef_backend *kernels_for(bool f64) {
    return &(f64 ? &ef_kernels_f64 : ef_best_kernels())->primitives;
}

static bool is_f64(ef_matrix matrix) { return matrix.dtype == EF_F64; }

static bool has_f64(const ef_map *problem) {
    bool found = is_f64(problem->source) || is_f64(problem->epilogue.y);
    for (int i = 0; i < problem->epilogue.op_count; i++)
        found = found || is_f64(problem->epilogue.ops[i].operand);
    return found;
}

static bool is_plain(const ef_gemm *problem) {
    const ef_matrix y = problem->epilogue.y;
    return problem->fusion == EF_FUSE_ELEMENTWISE && problem->epilogue.op_count == 0 &&
           (y.dtype == EF_F32 || y.dtype == EF_F64);
}

static bool gemm(ef_call *call, const ef_gemm *problem) {
    if (problem->a_sums) return false;
    if (call->exec.force_general || is_f64(problem->a)) call->general = true;
    if (call->exec.force_general && !is_plain(problem)) return false;
    return kernels_for(is_f64(problem->a))->gemm(call, problem);
}

static void cross_entropy(ef_call *call, const ef_loss_rows *rows) {
    kernels_for(rows->tokens.arithmetic == EF_F64)->cross_entropy(call, rows);
}

static void move_rows(ef_call *call, const ef_row_move *move) {
    kernels_for(is_f64(move->source) || is_f64(move->destination))->move_rows(call, move);
}

static int64_t loss_scratch(const ef_call *call, const ef_tokens *tokens, ef_dtype dtype,
                            int64_t columns) {
    (void)tokens;
    (void)columns;
    return dtype == EF_F32 && !call->exec.force_general ? EF_CPU_LOSS_SCRATCH : 0;
}

static void map(ef_call *call, const ef_map *problem) {
    kernels_for(has_f64(problem))->map(call, problem);
}

static void sum(ef_call *call, const ef_sum *problem) {
    kernels_for(has_f64(&problem->map))->sum(call, problem);
}

static void softmax(ef_call *call, const ef_softmax_problem *problem) {
    kernels_for(is_f64(problem->x) || is_f64(problem->y) || is_f64(problem->normalization.lse) ||
                is_f64(problem->scoring.bias))
        ->softmax(call, problem);
}

static void softmax_gradient(ef_call *call, const ef_softmax_gradient *problem) {
    kernels_for(is_f64(problem->source) || is_f64(problem->dy) || is_f64(problem->dx) ||
                is_f64(problem->lse) || is_f64(problem->dlse) || is_f64(problem->scoring.bias))
        ->softmax_gradient(call, problem);
}

static void glu(ef_call *call, const ef_glu_problem *problem) {
    kernels_for(is_f64(problem->value) || is_f64(problem->gate) || is_f64(problem->dy) ||
                is_f64(problem->y) || is_f64(problem->dvalue) || is_f64(problem->dgate))
        ->glu(call, problem);
}

static bool attention(ef_call *call, const ef_attention_problem *problem) {
    return problem->q.dtype != EF_F64 && kernels_for(false)->attention(call, problem);
}

static bool attention_gradient(ef_call *call, const ef_attention_gradient *gradient) {
    return gradient->forward.q.dtype != EF_F64 &&
           kernels_for(false)->attention_gradient(call, gradient);
}

static const ef_tuning tuning = {
    .head_bytes = INT64_C(2048) << 20,
    .repaying_rows = 64,
    .most_loss_terms = 256,
    .favors_epilogues = true,
};

static const ef_backend backend = {
    .tuning = &tuning,
    .is_synchronous = true,
    .gemm = gemm,
    .survey_labels = ef_cpu_survey_labels,
    .cross_entropy = cross_entropy,
    .sum_losses = ef_cpu_sum_losses,
    .move_rows = move_rows,
    .loss_scratch = loss_scratch,
    .map = map,
    .sum = sum,
    .softmax = softmax,
    .softmax_gradient = softmax_gradient,
    .glu = glu,
    .check_lse = ef_cpu_check_lse,
    .attention_stage = ef_cpu_attention_stage,
    .merge_attention = ef_cpu_merge_attention,
    .attention = attention,
    .attention_gradient = attention_gradient,
};

const ef_runtime ef_cpu_runtime = {
    .backend = &backend,
    .block_bytes = 64 << 20,
    .describe = describe,
    .enter = enter,
    .leave = leave,
    .allocate = allocate,
    .release = release,
};
