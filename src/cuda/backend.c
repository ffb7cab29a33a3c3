/* The CUDA backends: what every GPU has, and a table for each architecture that adds to it. */
#include "backend/backend.h"

#include <stdio.h>

#include "cuda/gemm/dispatch.h"
#include "cuda/primitives.h"
#include "cuda/runtime/context.h"
#include "cuda/runtime/cublas_library.h"

static void describe(ef_call *call, ef_device_info *info) {
    const ef_cuda_device *device = ef_cuda_find_device(call);
    if (!device) return;
    info->processors = device->multiprocessors;
    info->path = device->is_hopper ? EF_PATH_TUNED : EF_PATH_GENERAL;
    (void)snprintf(info->isa, sizeof info->isa, "sm_%d%d", device->major, device->minor);
    (void)snprintf(info->detail, sizeof info->detail, "%sgeneral products: %s",
                   device->is_imitated ? "imitated on sm_90; " : "", ef_cublas_description());
    ef_cuda_check(call, ef_driver.cuDeviceGetName(info->name, sizeof info->name, device->handle),
                  "reading the device's name");
}

/* ---- Any GPU --------------------------------------------------------------------------------- */

static const ef_tuning tuning = {
    .head_bytes = INT64_C(5632) << 20,
    .repaying_rows = 1024,
    .most_loss_terms = 1 << 15,
    .least_ragged_extent = 1024, /* cuBLASLt is several times slower on those */
};

#define ENTRY(name, type) .name = ef_cuda_##name,

/* The entries that every architecture has. */
// clang-format off
#define ANY_GPU \
    .tuning = &tuning, \
    .needs_aligned_operands = true, \
    .multiplies_narrow = true, \
    .takes_spaces = true, \
    .pads_groups = true, \
    EF_PRIMITIVES(ENTRY) \
    .spread = ef_cuda_spread, \
    .check_sequences = ef_cuda_check_sequences, \
    .copy_several = ef_cuda_copy_several, \
    .reduced_cross_entropy = ef_cuda_reduced_cross_entropy
// clang-format on

static const ef_backend general_backend = {ANY_GPU, .gemm = ef_general_gemm,
                                           .grouped_gemm = ef_general_grouped_gemm};

/* Each tile of weights reads all of x from L2. Past 16 rows, that costs more than a tiled GEMM's
 * further launches. */
static bool few_rows(ef_call *call, const ef_few_rows *problem) {
    return ef_stream_weights(call, problem, 16);
}

#define CACHE_UPDATES                                                                              \
    .update_cache = ef_cuda_update_cache, .update_and_attend = ef_cuda_update_and_attend

/* ---- Hopper ---------------------------------------------------------------------------------- */

static bool hopper_gemm(ef_call *call, const ef_gemm *gemm) {
    if (ef_sm90_prefers_cublas(call, gemm) && ef_suits_cublas(call, gemm) &&
        ef_cublas_gemm(call, gemm, false))
        return true;
    return ef_dispatch_gemm(call, &ef_sm90_gemm, gemm) || ef_general_gemm(call, gemm);
}

static bool hopper_grouped_gemm(ef_call *call, const ef_gemm *gemm) {
    return ef_dispatch_gemm(call, &ef_sm90_gemm, gemm) || ef_general_grouped_gemm(call, gemm);
}

static int64_t hopper_loss_scratch(const ef_call *call, const ef_tokens *tokens, ef_dtype dtype,
                                   int64_t columns) {
    (void)call;
    return ef_fused_loss_scratch(&ef_sm90_gemm, tokens, dtype, columns);
}

/* dweight takes whole waves, in each of which a cluster of two SMs does 256 x 256 of it. A pass
 * over dx takes as long as a wave when K is 6000. */
static int64_t hopper_chunk_cost(const ef_call *call, int64_t classes, int64_t k) {
    enum { CLUSTER_TILE = 256, WAVE_COST = 6000 };
    const int64_t clusters = ef_max(ef_cuda_device_of(call)->multiprocessors / 2, 1);
    const int64_t tiles = ef_divide_up(classes, CLUSTER_TILE) * ef_divide_up(k, CLUSTER_TILE);
    return ef_divide_up(tiles, clusters) * WAVE_COST + k;
}

static const ef_backend hopper_backend = {
    ANY_GPU,
    CACHE_UPDATES,
    .fuses_gates = true,
    .fuses_rotation = true,
    .fuses_grouped_gates = true,
    .fuses_sums = true,
    .gathers_m = true,
    .gathers_k = true,
    .gemm = hopper_gemm,
    .grouped_gemm = hopper_grouped_gemm,
    .few_rows = few_rows,
    .few_experts = ef_cuda_few_experts,
    .adapter_gradients = ef_cuda_adapter_gradients,
    .loss_scratch = hopper_loss_scratch,
    .chunk_cost = hopper_chunk_cost,
    .attention = ef_hopper_attention,
    .attention_gradient = ef_hopper_attention_gradient,
};

/* ---- The others, which multiply with mma.sync ------------------------------------------------ */

static bool mma_grouped_gemm(ef_call *call, const ef_gemm *gemm) {
    return ef_dispatch_gemm(call, &ef_sm80_gemm, gemm) || ef_general_grouped_gemm(call, gemm);
}

/* Even where mma.sync is far from a card's peak, its attention and grouped GEMMs are many times as
 * fast as the general path, and an adapter's gradients wait only for memory. */
#define MMA_KERNELS                                                                                \
    .attention = ef_mma_attention, .attention_gradient = ef_mma_attention_gradient,                \
    .grouped_gemm = mma_grouped_gemm, .gathers_m = true, .few_experts = ef_cuda_few_experts,       \
    .adapter_gradients = ef_cuda_adapter_gradients

/* cuBLASLt has a tile for every shape and card, so it keeps the products that it can do whole. Our
 * loop takes those for which it would need a further pass or GEMM, or could not skip tokens. */
static bool rtx_gemm(ef_call *call, const ef_gemm *gemm) {
    if (!gemm->live_rows && !gemm->live_k && ef_suits_cublas(call, gemm))
        return ef_general_gemm(call, gemm);
    return ef_dispatch_gemm(call, &ef_sm80_gemm, gemm) || ef_general_gemm(call, gemm);
}

/* Their tiled GEMMs need further launches to split K, so streaming wins for more rows. */
static bool rtx_few_rows(ef_call *call, const ef_few_rows *problem) {
    return ef_stream_weights(call, problem, 32);
}

static int64_t rtx_loss_scratch(const ef_call *call, const ef_tokens *tokens, ef_dtype dtype,
                                int64_t columns) {
    (void)call;
    return ef_fused_loss_scratch(&ef_sm80_gemm, tokens, dtype, columns);
}

/* sm_86 to sm_89 and sm_12x: RTX 30, 40 and 50, L4 and L40S. Their tensor cores are slow enough for
 * a plain loop to fill them, and their memory is slow enough for every saved pass to count. */
static const ef_backend rtx_backend = {
    ANY_GPU,
    CACHE_UPDATES,
    MMA_KERNELS,
    .fuses_gates = true,
    .fuses_grouped_gates = true,
    .gemm = rtx_gemm,
    .few_rows = rtx_few_rows,
    .loss_scratch = rtx_loss_scratch,
};

/* The A100, whose tensor cores are twice as fast for their loads as an RTX card's. cuBLASLt's loop
 * is a tenth ahead of a plain one there, which is more than the pass that fusion saves. */
static const ef_backend a100_backend = {
    ANY_GPU,
    CACHE_UPDATES,
    MMA_KERNELS,
    .fuses_grouped_gates = true,
    .gemm = ef_general_gemm,
    .few_rows = few_rows,
};

/* The B200, and any GPU that runs from PTX. mma.sync has a third of cuBLASLt's rate there. */
static const ef_backend b200_backend = {
    ANY_GPU, CACHE_UPDATES, MMA_KERNELS, .gemm = ef_general_gemm, .few_rows = few_rows,
};

/* ---- The choice ------------------------------------------------------------------------------ */

/* cmake/architectures.cmake builds each kernel for the GPUs whose table can launch it. */
static const ef_backend *backend_of(const ef_cuda_device *device) {
    if (device->is_hopper) return &hopper_backend;
    if (!device->has_machine_code) return &b200_backend;
    if (device->major == 8 && device->minor == 0) return &a100_backend;
    return device->major == 8 || device->major == 12 ? &rtx_backend : &b200_backend;
}

static bool enter(ef_call *call) {
    if (!ef_cuda_enter(call)) return false;
    if (!call->exec.force_general) call->backend = backend_of(ef_cuda_device_of(call));
    return true;
}

const ef_runtime ef_cuda_runtime = {
    .backend = &general_backend,
    .block_bytes = INT64_C(1) << 30,
    .describe = describe,
    .enter = enter,
    .leave = ef_cuda_leave,
    .allocate = ef_cuda_allocate,
    .release = ef_cuda_release,
};
