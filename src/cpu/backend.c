/* The CPU's table: each primitive goes to the f64 kernels or to the best f32 ones. */
#include "backend/backend.h"

#include <stdio.h>
#include <stdlib.h>

#include "cpu/isa.h"
#include "cpu/pool.h"
#include "cpu/primitives.h"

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

#define DISPATCH(name, type)                                                                       \
    static void name(ef_call *call, const type *problem) {                                         \
        kernels_for(call->has_f64)->name(call, problem);                                           \
    }
EF_VECTOR_PRIMITIVES(DISPATCH)

static bool is_plain(const ef_gemm *problem) {
    const ef_matrix y = problem->epilogue.y;
    return problem->fusion == EF_FUSE_ELEMENTWISE && problem->epilogue.op_count == 0 &&
           (y.dtype == EF_F32 || y.dtype == EF_F64);
}

static bool gemm(ef_call *call, const ef_gemm *problem) {
    if (problem->a_sums || problem->term_count || problem->piece_count) return false;
    const bool is_f64 = problem->a.dtype == EF_F64;
    if (call->exec.force_general || is_f64) call->general = true;
    if (call->exec.force_general && !is_plain(problem)) return false;
    if (is_f64 && problem->fusion != EF_FUSE_ELEMENTWISE) return false;
    return kernels_for(is_f64)->gemm(call, problem);
}

static bool grouped_gemm(ef_call *call, const ef_gemm *problem) {
    if (call->exec.force_general || call->has_f64) call->general = true;
    return kernels_for(call->has_f64)->grouped_gemm(call, problem);
}

static int64_t loss_scratch(const ef_call *call, const ef_tokens *tokens, ef_dtype dtype,
                            int64_t columns) {
    (void)tokens;
    (void)columns;
    return dtype == EF_F32 && !call->exec.force_general ? EF_CPU_LOSS_SCRATCH : 0;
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
    .least_saved_classes = 16,
    .repaying_rows = 64,
    .most_loss_terms = 256,
    .favors_epilogues = true,
};

#define VECTOR_ENTRY(name, type) .name = (name),
#define SCALAR_ENTRY(name, type) .name = ef_cpu_##name,

// clang-format off
static const ef_backend backend = {
    .tuning = &tuning,
    .is_synchronous = true,
    .favors = ef_has_fast_pairs,
    .gemm = gemm,
    .grouped_gemm = grouped_gemm,
    .loss_scratch = loss_scratch,
    .attention = attention,
    .attention_gradient = attention_gradient,
    EF_VECTOR_PRIMITIVES(VECTOR_ENTRY)
    EF_SCALAR_PRIMITIVES(SCALAR_ENTRY)
};
// clang-format on

const ef_runtime ef_cpu_runtime = {
    .backend = &backend,
    .block_bytes = 64 << 20,
    .describe = describe,
    .enter = enter,
    .leave = leave,
    .allocate = allocate,
    .release = release,
};
