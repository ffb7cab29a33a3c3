/* The CUDA backend's table, and the choice among its three ways to multiply. */
#include "core/backend.h"

#include <stdio.h>

#include "cuda/attention_steps.h"
#include "cuda/checks.h"
#include "cuda/context.h"
#include "cuda/cublas.h"
#include "cuda/cublas_library.h"
#include "cuda/hopper.h"
#include "cuda/hopper_attention.h"
#include "cuda/loss.h"
#include "cuda/rows.h"
#include "cuda/tiling.h"

extern ef_cuda_image ef_image_plain_product;
static ef_cuda_kernel plain_f32 = {.image = &ef_image_plain_product,
                                   .name = "ef_plain_product_f32"};
static ef_cuda_kernel plain_f64 = {.image = &ef_image_plain_product,
                                   .name = "ef_plain_product_f64"};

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

static void plain_product(ef_call *call, const ef_product *product) {
    const ef_extents extents = product->extents;
    const ef_plain_product_parameters parameters = {
        .extents = extents,
        .depth = product->depth,
        .a = product->a,
        .b = product->b,
        .y = product->epilogue.y,
        .scale = product->epilogue.scale,
    };
    const int64_t tiles = extents.batch * ef_divide_up(extents.rows, EF_PLAIN_TILE) *
                          ef_divide_up(extents.columns, EF_PLAIN_TILE);
    ef_cuda_launch(call, product->a.dtype == EF_F64 ? &plain_f64 : &plain_f32,
                   ef_grid_for(tiles, EF_TILE_THREADS), &parameters);
}

static bool may_use_hopper(const ef_call *call) {
    return !call->exec.force_general && ef_cuda_device_of(call)->is_hopper;
}

static bool product(ef_call *call, const ef_product *product) {
    if (may_use_hopper(call) && ef_hopper_product(call, product)) return true;
    if (product->a_sums || ef_present(product->second_b)) return false;
    call->general = true;
    if (product->normalizes) return false;
    if (ef_cublas_product(call, product)) return true;

    /* The plain kernel is far slower than cuBLASLt and a second pass, so it takes only what has
     * the form of the products that we may not decline. */
    const ef_matrix y = product->epilogue.y;
    if (product->epilogue.step_count > 0 || ef_element_size(y.dtype) < 4 ||
        !ef_rows_are_aligned(y, product->extents))
        return false;
    plain_product(call, product);
    return true;
}

static bool gated_product(ef_call *call, const ef_gated_product *product) {
    return may_use_hopper(call) && ef_hopper_gated_product(call, product);
}

static int64_t loss_scratch(const ef_call *call, const ef_tokens *tokens, ef_dtype dtype,
                            int64_t columns) {
    const bool fuses = may_use_hopper(call) && ef_element_size(dtype) == 2;
    return fuses ? ef_hopper_loss_scratch(tokens, columns) : 0;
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
    .takes_second_b = true,
    .takes_spaces = true,
    .enter = ef_cuda_enter,
    .leave = ef_cuda_leave,
    .describe = describe,
    .allocate = ef_cuda_allocate,
    .release = ef_cuda_release,
    .product = product,
    .gated_product = gated_product,
    .survey_labels = ef_cuda_survey_labels,
    .cross_entropy = ef_cuda_cross_entropy,
    .reduced_cross_entropy = ef_cuda_reduced_cross_entropy,
    .sum_losses = ef_cuda_sum_losses,
    .move_rows = ef_cuda_move_rows,
    .loss_scratch = loss_scratch,
    .loss_product = ef_hopper_loss_product,
    .map = ef_cuda_map,
    .sum = ef_cuda_sum,
    .softmax = ef_cuda_softmax,
    .softmax_gradient = ef_cuda_softmax_gradient,
    .check_lse = ef_cuda_check_lse,
    .check_sequences = ef_cuda_check_sequences,
    .attention_step = ef_cuda_attention_step,
    .merge_attention = ef_cuda_merge_attention,
    .glu = ef_cuda_glu,
    .attention = attention,
    .attention_gradient = attention_gradient,
};
