/* Launches the attention kernels for any GPU. Each work tile gets a block, so the GPU itself deals
 * them out, in the schedule's order. */
#include "cuda/attention/frame.h"
#include "cuda/attention/sm80/parameters.h"
#include "cuda/primitives.h"
#include "cuda/runtime/context.h"

extern ef_cuda_image ef_image_attention_sm80_forward, ef_image_attention_sm80_backward,
    ef_image_attention_sm80_every_gpu;

#define KERNEL(file, kernel)                                                                       \
    {                                                                                              \
        .image = &ef_image_attention_sm80_##file, .name = (kernel),                                \
        .shared_bytes = EF_MMA_SHARED_BYTES                                                        \
    }
#define PAIR(file, kernel)                                                                         \
    {                                                                                              \
        KERNEL(file, "mma_attention_" #kernel "_bf16"),                                            \
            KERNEL(file, "mma_attention_" #kernel "_f16")                                          \
    }

static ef_cuda_kernel *forward_kernel(ef_dtype dtype, int padded_dim, bool full) {
    static ef_cuda_kernel narrow[][2][2] = {
        {PAIR(forward, forward_64), PAIR(forward, full_forward_64)},
        {PAIR(forward, forward_128), PAIR(forward, full_forward_128)}};
    static ef_cuda_kernel wide[] = PAIR(every_gpu, full_forward_512);
    static ef_cuda_kernel f32 = KERNEL(every_gpu, "ffma_attention_forward_128");
    if (dtype == EF_F32) return &f32;
    return &(padded_dim > 128 ? wide : narrow[padded_dim / 128][full])[dtype == EF_F16];
}

static ef_cuda_kernel *backward_kernel(ef_dtype dtype, int padded_dim, bool full) {
    static ef_cuda_kernel narrow[][2][2] = {
        {PAIR(backward, backward_64), PAIR(backward, full_backward_64)},
        {PAIR(backward, backward_128), PAIR(backward, full_backward_128)},
        {PAIR(backward, backward_256), PAIR(backward, full_backward_256)}};
    static ef_cuda_kernel wide[] = PAIR(every_gpu, full_backward_512);
    static ef_cuda_kernel f32[] = {KERNEL(every_gpu, "ffma_attention_backward_64"),
                                   KERNEL(every_gpu, "ffma_attention_backward_128")};
    if (dtype == EF_F32) return &f32[padded_dim / 128];
    return &(padded_dim > 256 ? wide : narrow[padded_dim / 128][full])[dtype == EF_F16];
}

/* A plain forward has twice the queries in a tile, which pays if they and the device are full. */
static bool suits_plain_forward(const ef_call *call, const ef_attention_problem *problem,
                                int padded_dim) {
    if (padded_dim > 128 || ef_needs_full_attention(problem)) return false;
    const ef_attention_forward_parameters tile = ef_pack_queries(problem, 128);
    return tile.warpgroups == 2 &&
           ef_count_work_tiles(problem, &tile) >= ef_cuda_device_of(call)->multiprocessors;
}

bool ef_mma_attention(ef_call *call, const ef_attention_problem *problem) {
    const int padded_dim = ef_padded_head_dim(call, problem);
    if (!padded_dim) return false;
    if (ef_decode_attention(call, problem, padded_dim)) return true;
    const int64_t used = call->used;
    const ef_cuda_device *device = ef_cuda_device_of(call);
    const int size = (int)ef_element_size(problem->q.dtype);
    const bool full = !suits_plain_forward(call, problem, padded_dim);
    const ef_forward_tiling tiling = ef_mma_forward_tiling(size, padded_dim, full);
    const int chunks = (int)ef_divide_up(problem->head_dim, tiling.columns);
    const int64_t parts = ef_divide_up(problem->value_head_dim, EF_MMA_VALUE_COLUMNS);
    const int64_t resident =
        ef_min(tiling.blocks, device->shared_bytes /
                                  (ef_mma_forward_bytes(size, tiling, chunks, size == 4) + 1024));

    ef_attention_parameters parameters = {.forward = ef_pack_queries(problem, tiling.queries)};
    parameters.schedule =
        ef_schedule_attention_forward(call, problem, &parameters.forward, tiling.step_keys,
                                      ef_divide_up(resident * device->multiprocessors, parts));
    ef_begin_attention(call, problem, ef_mma_stages(size, padded_dim), &parameters);
    const bool has_scores = size == 4 || parameters.scoring.staged;
    const ef_cuda_grid grid = {parameters.schedule.count * parts, 32 * EF_MMA_FORWARD_WARPS,
                               ef_mma_forward_bytes(size, tiling, chunks, has_scores), .pdl = true};
    ef_cuda_launch(call, forward_kernel(problem->q.dtype, padded_dim, full), grid, &parameters);
    ef_end_attention(call, &parameters);
    call->used = used;
    return true;
}

bool ef_mma_attention_gradient(ef_call *call, const ef_attention_gradient *gradient) {
    const ef_attention_problem *problem = &gradient->forward;
    const int padded_dim = ef_padded_head_dim(call, problem);
    if (!padded_dim || !ef_takes_attention_gradient(call, gradient)) return false;
    const int64_t used = call->used;
    const bool full = ef_needs_full_attention(problem);
    const ef_backward_tiling tiling =
        ef_mma_backward_tiling((int)ef_element_size(problem->q.dtype), padded_dim, full);

    ef_attention_finish finish;
    ef_begin_attention_gradient(call, gradient, &tiling, &finish);
    const ef_cuda_grid grid = {finish.parameters.schedule.count, 32 * EF_ATTENTION_BACKWARD_WARPS,
                               EF_MMA_SHARED_BYTES, .pdl = true};
    ef_cuda_launch(call, backward_kernel(problem->q.dtype, padded_dim, full), grid,
                   &finish.parameters);
    ef_end_attention_gradient(call, &finish);
    call->used = used;
    return true;
}
