/* Launches the kernels for decoding. */
#include "cuda/attention/decode_parameters.h"
#include "cuda/attention/frame.h"
#include "cuda/common/tiling.h"
#include "cuda/primitives.h"
#include "cuda/runtime/context.h"

extern ef_cuda_image ef_image_attention_decode, ef_image_attention_cache_update;

#define KERNEL(padded_dim, suffix)                                                                 \
    {                                                                                              \
        .image = &ef_image_attention_decode, .name = "mma_attention_decode_" #padded_dim suffix,   \
        .shared_bytes = EF_ATTENTION_DECODE_BYTES(padded_dim, EF_ATTENTION_DECODE_WARPS)           \
    }
#define KERNELS(padded_dim)                                                                        \
    {{KERNEL(padded_dim, "_bf16"), KERNEL(padded_dim, "_f16")},                                    \
     {KERNEL(padded_dim, "_update_bf16"), KERNEL(padded_dim, "_update_f16")}},

/* Then without and with an update, and then by dtype. */
static ef_cuda_kernel by_head_dim[][2][2] = {EF_ATTENTION_DECODE_HEAD_DIMS(KERNELS)};

/* An update needs a thread for every 8 columns of the new heads. Returns false if no block has so
 * many. */
static bool widen_for_update(const ef_call *call, const ef_attention_problem *problem,
                             int padded_dim, ef_attention_decode_plan *plan) {
    const int64_t heads = (ef_group_size(problem) + 2) * problem->queries;
    plan->warps = (int32_t)ef_max(plan->warps, ef_divide_up(heads * padded_dim / 8, 32));
    return plan->warps <= EF_ATTENTION_DECODE_WARPS &&
           EF_ATTENTION_DECODE_BYTES(padded_dim, plan->warps) <=
               ef_block_shared_bytes(ef_cuda_device_of(call));
}

static bool decode(ef_call *call, const ef_attention_problem *problem, int padded_dim,
                   const ef_cache_update *update) {
    if (problem->q.dtype == EF_F32 || padded_dim > 256 || ef_modifies_scores(problem) ||
        problem->dropout_state.dtype || problem->mask.head_stride || problem->mask.row_stride)
        return false;
    ef_attention_decode_plan plan = ef_plan_attention_decode(call, problem, padded_dim);
    if (!plan.warps) return false;
    const bool updates = update->x.dtype;
    if (updates && !widen_for_update(call, problem, padded_dim, &plan)) return false;
    const int64_t used = call->used;
    const ef_decode_parameters parameters = {
        {plan.blocks, (int32_t)ef_group_size(problem),
         (uint32_t)ef_divide_up(1 << 16, problem->queries), (float)problem->scale,
         ef_with_aligned_operands(call, *problem, (ef_attention_loader){.whole_pieces = true})},
        *update};
    const ef_cuda_grid grid = {.blocks = problem->batch * problem->key_heads * plan.blocks,
                               .threads = 32 * plan.warps,
                               .shared_bytes = EF_ATTENTION_DECODE_BYTES(padded_dim, plan.warps),
                               .cluster = plan.blocks,
                               .pdl = true};
    ef_cuda_launch(call, &by_head_dim[padded_dim / 128][updates][problem->q.dtype == EF_F16], grid,
                   &parameters);
    call->used = used;
    return true;
}

bool ef_decode_attention(ef_call *call, const ef_attention_problem *problem, int padded_dim) {
    return decode(call, problem, padded_dim, &(ef_cache_update){0});
}

/* ---- New tokens ------------------------------------------------------------------------------ */

static bool suits_rule(const ef_norm_rule *rule, ef_dtype dtype) {
    return rule->weight.dtype == dtype && (uintptr_t)rule->weight.data % EF_VECTOR_BYTES == 0 &&
           ef_is_plain_rms(rule);
}

/* With more tokens, launches matter less than the row kernels' better use of memory. */
static bool suits_update(const ef_cache_update *update) {
    enum { MOST_TOKENS = 256, MOST_HEADS = 1 << 16, WIDEST_HEAD = 256 };
    const ef_rotation *rotation = &update->queries;
    const ef_heads_shape shape = rotation->shape;
    const ef_dtype dtype = update->x.dtype,
                   of_tables = rotation->cos.dtype == EF_F32 ? EF_F32 : dtype;
    const int64_t columns = shape.columns;
    return ef_element_size(dtype) == 2 && shape.batch * shape.rows <= MOST_TOKENS &&
           shape.heads <= MOST_HEADS && update->capacity <= INT32_MAX && columns <= WIDEST_HEAD &&
           (columns | rotation->rotated) % EF_CHUNK == 0 && ef_is_addressable(update->x, dtype) &&
           ef_is_addressable(update->key_cache, dtype) &&
           ef_is_addressable(update->value_cache, dtype) &&
           (rotation->rotated == 0 || (ef_is_addressable(rotation->cos, of_tables) &&
                                       ef_is_addressable(rotation->sin, of_tables))) &&
           (!rotation->normalizes ||
            (suits_rule(&rotation->rule, dtype) && suits_rule(&update->keys.rule, dtype)));
}

bool ef_cuda_update_cache(ef_call *call, const ef_cache_update *update) {
    static ef_cuda_kernel kernels[] = {
        {.image = &ef_image_attention_cache_update, .name = "ef_update_cache_bf16"},
        {.image = &ef_image_attention_cache_update, .name = "ef_update_cache_f16"}};
    enum { WARPS = 4 };
    if (!suits_update(update)) return false;
    const ef_heads_shape shape = update->queries.shape;
    const int64_t heads = shape.batch * shape.rows * (shape.heads + 2 * update->keys.shape.heads);
    ef_cuda_launch(call, &kernels[update->x.dtype == EF_F16],
                   ef_pdl_grid_for(ef_divide_up(heads, WARPS), 32 * WARPS), update);
    return true;
}

bool ef_cuda_update_and_attend(ef_call *call, const ef_cache_update *update,
                               const ef_attention_problem *problem) {
    const int padded_dim = ef_padded_head_dim(call, problem);
    return padded_dim && suits_update(update) && decode(call, problem, padded_dim, update);
}
