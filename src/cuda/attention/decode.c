/* Launches the kernel for decoding. */
#include "cuda/attention/frame.h"
#include "cuda/runtime/launch.h"

extern ef_cuda_image ef_image_attention_decode;

#define KERNEL(padded_dim, suffix)                                                                 \
    {                                                                                              \
        .image = &ef_image_attention_decode, .name = "mma_attention_decode_" #padded_dim suffix,   \
        .shared_bytes = EF_ATTENTION_DECODE_BYTES(padded_dim, EF_ATTENTION_DECODE_WARPS)           \
    }
#define PAIR(padded_dim) {KERNEL(padded_dim, "_bf16"), KERNEL(padded_dim, "_f16")},

static ef_cuda_kernel by_head_dim[][2] = {EF_ATTENTION_DECODE_HEAD_DIMS(PAIR)};

bool ef_decode_attention(ef_call *call, const ef_attention_problem *problem, int padded_dim) {
    if (problem->q.dtype == EF_F32 || padded_dim > 256 || ef_needs_full_attention(problem))
        return false;
    const ef_attention_decode_plan plan = ef_plan_attention_decode(call, problem, padded_dim);
    if (!plan.warps) return false;
    const int64_t used = call->used;
    ef_attention_decode parameters = {
        plan.blocks, (int32_t)ef_group_size(problem),
        (uint32_t)ef_divide_up(1 << 16, problem->queries), (float)problem->scale,
        ef_with_aligned_operands(call, *problem, (ef_attention_loader){.whole_pieces = true})};
    const ef_cuda_grid grid = {.blocks = problem->batch * problem->key_heads * plan.blocks,
                               .threads = 32 * plan.warps,
                               .shared_bytes = EF_ATTENTION_DECODE_BYTES(padded_dim, plan.warps),
                               .cluster = plan.blocks,
                               .pdl = true};
    ef_cuda_launch(call, &by_head_dim[padded_dim / 128][problem->q.dtype == EF_F16], grid,
                   &parameters);
    call->used = used;
    return true;
}
