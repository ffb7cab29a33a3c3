/* Launches Hopper's attention kernels. */
#include "cuda/attention/frame.h"
#include "cuda/attention/sm90/heuristics.h"
#include "cuda/primitives.h"
#include "cuda/runtime/context.h"
#include "cuda/runtime/tensor_map.h"

extern ef_cuda_image ef_image_attention_sm90_forward, ef_image_attention_sm90_backward,
    ef_image_attention_sm90_dropout_forward, ef_image_attention_sm90_dropout_backward,
    ef_image_attention_sm90_full_forward, ef_image_attention_sm90_full_backward,
    ef_image_attention_sm90_small_forward;

/* Each for bf16 and for f16. */
typedef struct kernels {
    ef_cuda_kernel forward[2], backward[2];
} kernels;

#define KERNEL(kind, padded_dim, suffix, blocks)                                                   \
    {                                                                                              \
        .image = &ef_image_attention_sm90_##kind,                                                  \
        .name = "wgmma_attention_" #kind "_" #padded_dim suffix,                                   \
        .shared_bytes = EF_ATTENTION_SHARED_BYTES(blocks)                                          \
    }
#define PAIR(kind, padded_dim, blocks)                                                             \
    { KERNEL(kind, padded_dim, "_bf16", blocks), KERNEL(kind, padded_dim, "_f16", blocks) }
#define PLAIN_KERNELS(padded_dim) {PAIR(forward, padded_dim, 1), PAIR(backward, padded_dim, 1)},
#define DROPOUT_KERNELS(padded_dim)                                                                \
    {PAIR(dropout_forward, padded_dim,                                                             \
          EF_ATTENTION_DROPOUT_IS_SMALL(padded_dim) ? EF_ATTENTION_SMALL_BLOCKS(padded_dim) : 1),  \
     PAIR(dropout_backward, padded_dim, 1)},
#define FULL_KERNELS(padded_dim)                                                                   \
    {PAIR(full_forward, padded_dim, 1), PAIR(full_backward, padded_dim, 1)},
#define SMALL_KERNELS(padded_dim)                                                                  \
    PAIR(small_forward, padded_dim, EF_ATTENTION_SMALL_BLOCKS(padded_dim)),

/* Both go by padded_dim / 128. */
static kernels by_form[][3] = {
    [EF_PLAIN_FORM] = {EF_ATTENTION_HEAD_DIMS(PLAIN_KERNELS)},
    [EF_DROPOUT_FORM] = {EF_ATTENTION_DROPOUT_HEAD_DIMS(DROPOUT_KERNELS)},
    [EF_FULL_FORM] = {EF_ATTENTION_HEAD_DIMS(FULL_KERNELS)},
};
static ef_cuda_kernel small_by_head_dim[][2] = {EF_ATTENTION_SMALL_HEAD_DIMS(SMALL_KERNELS)};

static ef_attention_loader loader_of(ef_attention_form form) {
    return (ef_attention_loader){.stages = form == EF_FULL_FORM};
}

/* The rest go to the kernels that every GPU has. */
static bool has_kernels(const ef_attention_problem *problem, int padded_dim) {
    return problem->q.dtype != EF_F32 && padded_dim <= 256;
}

static ef_attention_form form_of(const ef_attention_problem *problem, int padded_dim) {
    if (!ef_needs_full_attention(problem)) return EF_PLAIN_FORM;
    const bool masks_only_keys = !problem->mask.head_stride && !problem->mask.row_stride;
    return problem->dropout_state.dtype && masks_only_keys && !ef_modifies_scores(problem) &&
                   padded_dim <= 128
               ? EF_DROPOUT_FORM
               : EF_FULL_FORM;
}

/* TMA boxes are one swizzle atom wide. */
static void encode_map(ef_call *call, CUtensorMap *map, ef_heads operand, ef_heads_shape shape,
                       int box_rows, int box_heads) {
    const ef_mapped_tensor tensor = {.data = operand.data,
                                     .dtype = operand.dtype,
                                     .columns = shape.columns,
                                     .outer = {{shape.rows, operand.row_stride, box_rows},
                                               {shape.heads, operand.head_stride, box_heads},
                                               {shape.batch, operand.batch_stride, 1}}};
    ef_encode_tensor_map(call, map, &tensor);
}

/* The maps that both directions need, for boxes of the given sizes. */
static void encode_maps(ef_call *call, ef_mapped_attention *mapped, int queries, int heads,
                        int keys) {
    const ef_attention_problem *problem = &mapped->parameters.problem;
    const ef_attention_staged staged = mapped->parameters.scoring.staged;
    ef_attention_maps *const maps = &mapped->maps;
    encode_map(call, &maps->q, problem->q, ef_query_shape(problem, problem->head_dim), queries,
               heads);
    encode_map(call, &maps->k, problem->k, ef_key_shape(problem, problem->head_dim), keys, 1);
    encode_map(call, &maps->v, problem->v, ef_key_shape(problem, problem->value_head_dim), keys, 1);
    if (staged)
        encode_map(call, &maps->staged, staged == EF_STAGED_BIAS ? problem->bias : problem->mask,
                   ef_query_shape(problem, problem->keys), queries, heads);
}

static void launch_main_loop(ef_call *call, ef_cuda_kernel pair[2], int warpgroups, int64_t blocks,
                             const ef_mapped_attention *mapped) {
    ef_cuda_kernel *const kernel = &pair[mapped->parameters.problem.q.dtype == EF_F16];
    const ef_cuda_grid grid = {ef_min(mapped->parameters.schedule.count, blocks),
                               128 * (1 + warpgroups), kernel->shared_bytes, .pdl = true};
    ef_cuda_launch(call, kernel, grid, mapped);
}

bool ef_hopper_attention(ef_call *call, const ef_attention_problem *problem) {
    const int padded_dim = ef_padded_head_dim(call, problem);
    if (!padded_dim) return false;
    if (!has_kernels(problem, padded_dim)) return ef_mma_attention(call, problem);
    if (ef_decode_attention(call, problem, padded_dim)) return true;
    const int64_t used = call->used;
    const ef_attention_form form = form_of(problem, padded_dim);
    const ef_attention_forward_plan plan =
        ef_plan_attention_forward(call, problem, padded_dim, form);

    ef_mapped_attention mapped = {.parameters = {.schedule = plan.schedule, .forward = plan.tile}};
    ef_attention_parameters *const parameters = &mapped.parameters;
    ef_begin_attention(call, problem, loader_of(form), parameters);
    encode_maps(call, &mapped, plan.tile.packing.queries, plan.tile.packing.heads, plan.step_keys);
    if (plan.needs_counter) {
        parameters->schedule.counter = ef_take(call, sizeof(uint32_t));
        ef_cuda_fill(call, parameters->schedule.counter, 0, 1);
    }
    ef_cuda_kernel *const pair = plan.small && form == EF_PLAIN_FORM
                                     ? small_by_head_dim[padded_dim / 128]
                                     : by_form[form][padded_dim / 128].forward;
    launch_main_loop(call, pair, plan.warpgroups, plan.blocks, &mapped);
    ef_end_attention(call, parameters);
    call->used = used;
    return true;
}

bool ef_hopper_attention_gradient(ef_call *call, const ef_attention_gradient *gradient) {
    const ef_attention_problem *problem = &gradient->forward;
    const int padded_dim = ef_padded_head_dim(call, problem);
    if (!has_kernels(problem, padded_dim)) return ef_mma_attention_gradient(call, gradient);
    if (!padded_dim || !ef_takes_attention_gradient(call, gradient)) return false;
    const int64_t used = call->used;
    const int queries = EF_ATTENTION_TILE_QUERIES(padded_dim);
    const ef_attention_form form = form_of(problem, padded_dim);
    const ef_backward_tiling tiling = {EF_ATTENTION_BACKWARD_KEYS,
                                       EF_ATTENTION_BACKWARD_SPLITS(padded_dim),
                                       queries,
                                       queries,
                                       .loader = loader_of(form),
                                       .finishes_dq =
                                           EF_ATTENTION_STAGES_DQ(padded_dim, form) &&
                                           ef_prefers_to_finish_dq(call, problem, padded_dim)};

    ef_attention_finish finish;
    ef_begin_attention_gradient(call, gradient, &tiling, &finish);
    ef_mapped_attention mapped = {.parameters = finish.parameters};
    encode_maps(call, &mapped, queries, 1, tiling.keys);
    encode_map(call, &mapped.maps.dy, finish.parameters.backward.dy,
               ef_query_shape(problem, problem->value_head_dim), queries, 1);
    launch_main_loop(call, by_form[form][padded_dim / 128].backward,
                     EF_ATTENTION_BACKWARD_WARPS / 4, ef_cuda_device_of(call)->multiprocessors,
                     &mapped);
    ef_end_attention_gradient(call, &finish);
    call->used = used;
    return true;
}
