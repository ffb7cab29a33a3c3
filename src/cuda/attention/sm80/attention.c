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

#define PLAIN(head_dim)                                                                            \
    {head_dim, PAIR(forward, forward_##head_dim), PAIR(backward, backward_##head_dim)},

/* The kernels for one padded head dimension, in bf16 and f16 or else in f32. */
typedef struct kernels {
    int32_t head_dim;
    ef_cuda_kernel forward[2], backward[2];
} kernels;

static kernels plain_kernels[] = {EF_MMA_PLAIN_HEAD_DIMS(PLAIN)};
static kernels full_kernels[] = {
    {64, PAIR(forward, full_forward_64), PAIR(backward, full_backward_64)},
    {128, PAIR(forward, full_forward_128), PAIR(backward, full_backward_128)},
    {256, PAIR(every_gpu, full_forward_512), PAIR(backward, full_backward_256)},
    {512, PAIR(every_gpu, full_forward_512), PAIR(every_gpu, full_backward_512)}};
static kernels f32_kernels[] = {{64,
                                 {KERNEL(every_gpu, "ffma_attention_forward_128")},
                                 {KERNEL(every_gpu, "ffma_attention_backward_64")}},
                                {128,
                                 {KERNEL(every_gpu, "ffma_attention_forward_128")},
                                 {KERNEL(every_gpu, "ffma_attention_backward_128")}}};

static int64_t wider_head_dim(const ef_attention_problem *problem) {
    return ef_max(problem->head_dim, problem->value_head_dim);
}

static bool suits_plain_kernels(const ef_attention_problem *problem) {
    return problem->q.dtype != EF_F32 && wider_head_dim(problem) <= 256 &&
           !ef_needs_full_attention(problem);
}

/* The narrowest that take the problem. */
static kernels *kernels_for(const ef_attention_problem *problem, bool full) {
    kernels *choice = problem->q.dtype == EF_F32 ? f32_kernels
                      : full                     ? full_kernels
                                                 : plain_kernels;
    while (choice->head_dim < wider_head_dim(problem)) choice++;
    return choice;
}

static ef_attention_loader loader_of(int size, const kernels *choice) {
    return (ef_attention_loader){ef_mma_stages(size, choice->head_dim), .whole_pieces = true};
}

/* A narrow plain forward has twice the queries in a tile, which pays if that and the device are
 * full. */
static bool fills_plain_tiles(const ef_call *call, const ef_attention_problem *problem) {
    if (wider_head_dim(problem) > 128) return true;
    const ef_attention_forward_parameters tile = ef_pack_queries(problem, 128);
    return tile.warpgroups == 2 &&
           ef_count_work_tiles(problem, &tile) >= ef_cuda_device_of(call)->multiprocessors;
}

bool ef_mma_attention(ef_call *call, const ef_attention_problem *problem) {
    const int padded_dim = ef_padded_head_dim(call, problem);
    if (!padded_dim) return false;
    if (ef_decode_attention(call, problem, padded_dim)) return true;
    const int64_t used = call->used;
    const int size = (int)ef_element_size(problem->q.dtype);
    const bool full = !suits_plain_kernels(problem) || !fills_plain_tiles(call, problem);
    kernels *const choice = kernels_for(problem, full);
    const ef_mma_forward tiling = ef_tile_mma_forward(size, choice->head_dim, full);
    const int chunks =
        (int)ef_divide_up(full ? problem->head_dim : choice->head_dim, tiling.columns);
    const int64_t parts = ef_divide_up(problem->value_head_dim, EF_MMA_VALUE_COLUMNS);

    const ef_cuda_device *device = ef_cuda_device_of(call);
    const int64_t resident =
        ef_min(tiling.blocks, device->shared_bytes /
                                  (ef_mma_forward_bytes(size, tiling, chunks, size == 4) + 1024));
    ef_attention_parameters parameters = {.forward = ef_pack_queries(problem, tiling.queries)};
    parameters.schedule =
        ef_schedule_attention_forward(call, problem, &parameters.forward, tiling.step_keys,
                                      ef_divide_up(resident * device->multiprocessors, parts));

    ef_begin_attention(call, problem, loader_of(size, choice), &parameters);
    const bool has_scores = size == 4 || parameters.scoring.staged;
    const ef_cuda_grid grid = {parameters.schedule.count * parts, 32 * tiling.warps,
                               ef_mma_forward_bytes(size, tiling, chunks, has_scores), .pdl = true};
    ef_cuda_launch(call, &choice->forward[problem->q.dtype == EF_F16], grid, &parameters);
    ef_end_attention(call, &parameters);
    call->used = used;
    return true;
}

bool ef_mma_attention_gradient(ef_call *call, const ef_attention_gradient *gradient) {
    const ef_attention_problem *problem = &gradient->forward;
    if (!ef_padded_head_dim(call, problem) || !ef_takes_attention_gradient(call, gradient))
        return false;
    const int64_t used = call->used;
    const int size = (int)ef_element_size(problem->q.dtype);
    const bool full = !suits_plain_kernels(problem);
    kernels *const choice = kernels_for(problem, full);
    const ef_mma_backward tiling = ef_tile_mma_backward(size, choice->head_dim, full);
    const ef_backward_tiling shared = {.keys = tiling.keys,
                                       .splits = 1,
                                       .step_queries = tiling.step_queries,
                                       .tile_queries = EF_ATTENTION_TILE_QUERIES(choice->head_dim),
                                       .loader = loader_of(size, choice),
                                       .dq_is_planar = true};

    ef_attention_finish finish;
    ef_begin_attention_gradient(call, gradient, &shared, &finish);
    const ef_cuda_grid grid = {finish.parameters.schedule.count, 32 * tiling.warps,
                               ef_mma_backward_bytes(tiling), .pdl = true};
    ef_cuda_launch(call, &choice->backward[problem->q.dtype == EF_F16], grid, &finish.parameters);
    ef_end_attention_gradient(call, &finish);
    call->used = used;
    return true;
}
