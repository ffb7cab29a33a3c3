/* The CUDA backend's table, and the choice among its three ways to multiply. */
#include "backend/backend.h"

#include <stdio.h>

#include "cuda/attention/general.h"
#include "cuda/attention/sm90/attention.h"
#include "cuda/checks/checks.h"
#include "cuda/common/tiling.h"
#include "cuda/gemm/cublas.h"
#include "cuda/gemm/dispatch.h"
#include "cuda/primitives.h"
#include "cuda/rows/loss/loss.h"
#include "cuda/runtime/context.h"
#include "cuda/runtime/cublas_library.h"

extern ef_cuda_image ef_image_gemm_plain;
static ef_cuda_kernel plain_f32 = {.image = &ef_image_gemm_plain, .name = "ef_plain_product_f32"};
static ef_cuda_kernel plain_f64 = {.image = &ef_image_gemm_plain, .name = "ef_plain_product_f64"};

static void describe(ef_call *call, ef_device_info *info) {
    const ef_cuda_device *device = ef_cuda_find_device(call);
    if (!device) return;
    info->processors = device->multiprocessors;
    info->path = device->is_hopper ? EF_PATH_TUNED : EF_PATH_GENERAL;
    (void)snprintf(info->isa, sizeof info->isa, "sm_%d%d", device->major, device->minor);
    (void)snprintf(info->detail, sizeof info->detail, "general products: %s",
                   ef_cublas_description());
    ef_cuda_check(call, ef_driver.cuDeviceGetName(info->name, sizeof info->name, device->handle),
                  "reading the device's name");
}

static void plain_product(ef_call *call, const ef_gemm *gemm) {
    const ef_extents extents = gemm->extents;
    const ef_plain_product_parameters parameters = {
        .extents = extents,
        .k = gemm->k,
        .a = gemm->a,
        .b = gemm->b,
        .y = gemm->epilogue.y,
        .scale = gemm->epilogue.scale,
    };
    const int64_t tiles = extents.batch * ef_divide_up(extents.rows, EF_PLAIN_TILE) *
                          ef_divide_up(extents.columns, EF_PLAIN_TILE);
    ef_cuda_launch(call, gemm->a.dtype == EF_F64 ? &plain_f64 : &plain_f32,
                   ef_grid_for(tiles, EF_TILE_THREADS), &parameters);
}

static bool may_use_hopper(const ef_call *call) {
    return !call->exec.force_general && ef_cuda_device_of(call)->is_hopper;
}

static bool gemm(ef_call *call, const ef_gemm *gemm) {
    if (may_use_hopper(call) && ef_dispatch_gemm(call, &ef_sm90_gemm, gemm)) return true;
    if (gemm->a_sums || ef_present(gemm->second_b)) return false;
    call->general = true;
    if (gemm->fusion != EF_FUSE_ELEMENTWISE) return false;
    if (ef_cublas_gemm(call, gemm)) return true;

    /* The plain kernel is far slower than cuBLASLt and a second pass, so it takes only what has
     * the form of the products that we may not decline. */
    const ef_matrix y = gemm->epilogue.y;
    if (gemm->epilogue.op_count > 0 || ef_element_size(y.dtype) < 4 ||
        !ef_rows_are_aligned(y, gemm->extents))
        return false;
    plain_product(call, gemm);
    return true;
}

static int64_t loss_scratch(const ef_call *call, const ef_tokens *tokens, ef_dtype dtype,
                            int64_t columns) {
    const bool fuses = may_use_hopper(call) && ef_element_size(dtype) == 2;
    return fuses ? ef_fused_loss_scratch(tokens, columns) : 0;
}

static bool attention(ef_call *call, const ef_attention_problem *problem) {
    return may_use_hopper(call) && ef_hopper_attention(call, problem);
}

static bool attention_gradient(ef_call *call, const ef_attention_gradient *gradient) {
    return may_use_hopper(call) && ef_hopper_attention_gradient(call, gradient);
}

const ef_backend ef_cuda_backend = {
    .block_bytes = INT64_C(1) << 30,
    .repaying_rows = 1024,
    .most_loss_terms = 1 << 15,
    .needs_regular_operands = true,
    .fuses_sums = true,
    .fuses_gates = true,
    .takes_second_b = true,
    .takes_spaces = true,
    .enter = ef_cuda_enter,
    .leave = ef_cuda_leave,
    .describe = describe,
    .allocate = ef_cuda_allocate,
    .release = ef_cuda_release,
    .gemm = gemm,
    .survey_labels = ef_cuda_survey_labels,
    .cross_entropy = ef_cuda_cross_entropy,
    .reduced_cross_entropy = ef_cuda_reduced_cross_entropy,
    .sum_losses = ef_cuda_sum_losses,
    .move_rows = ef_cuda_move_rows,
    .loss_scratch = loss_scratch,
    .map = ef_cuda_map,
    .sum = ef_cuda_sum,
    .softmax = ef_cuda_softmax,
    .softmax_gradient = ef_cuda_softmax_gradient,
    .check_lse = ef_cuda_check_lse,
    .check_sequences = ef_cuda_check_sequences,
    .attention_stage = ef_cuda_attention_stage,
    .merge_attention = ef_cuda_merge_attention,
    .glu = ef_cuda_glu,
    .attention = attention,
    .attention_gradient = attention_gradient,
};
