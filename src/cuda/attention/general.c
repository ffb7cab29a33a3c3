/* CUDA's side of backend/attention_general.h, for every GPU. */
#include "cuda/primitives.h"
#include "cuda/runtime/launch.h"

extern ef_cuda_image ef_image_attention_general;
#define KERNEL(kernel)                                                                             \
    { .image = &ef_image_attention_general, .name = "ef_" #kernel }
static ef_cuda_kernel steps[] = {KERNEL(attention_step_f32), KERNEL(attention_step_f64)};
static ef_cuda_kernel merges[] = {KERNEL(merge_attention_f32), KERNEL(merge_attention_f64)};

/* A warp for each row if a grid can hold that many; the kernels loop over the rest. */
static ef_cuda_grid grid_of(int64_t rows) {
    enum { WARPS = 4 };
    return (ef_cuda_grid){.blocks = ef_min(ef_divide_up(rows, WARPS), INT32_MAX),
                          .threads = 32 * WARPS};
}

void ef_cuda_attention_stage(ef_call *call, const ef_attention_stage *step) {
    const bool is_f64 = ef_attention_arithmetic(&step->gradient.forward) == EF_F64;
    ef_cuda_launch(call, &steps[is_f64], grid_of(step->rows), step);
}

void ef_cuda_merge_attention(ef_call *call, const ef_merge_problem *problem) {
    const bool is_f64 = problem->part_lse.first.dtype == EF_F64;
    ef_cuda_launch(call, &merges[is_f64], grid_of(problem->rows), problem);
}
