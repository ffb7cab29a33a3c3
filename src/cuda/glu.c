/* Plans a GLU, with or without its gradients. */
#include "cuda/rows.h"
#include "cuda/tiling.h"

extern ef_cuda_image ef_image_glu;

/* Forward and backward: first for any operands but f64, then by dtype. Those of f64 take any
 * operands too; the others take whole, aligned vectors of their dtype. */
static ef_cuda_kernel kernels[][2] = {
    {{.image = &ef_image_glu, .name = "ef_glu_any"},
     {.image = &ef_image_glu, .name = "ef_glu_gradient_any"}},
    [EF_F32] = {{.image = &ef_image_glu, .name = "ef_glu_f32"},
                {.image = &ef_image_glu, .name = "ef_glu_gradient_f32"}},
    [EF_BF16] = {{.image = &ef_image_glu, .name = "ef_glu_bf16"},
                 {.image = &ef_image_glu, .name = "ef_glu_gradient_bf16"}},
    [EF_F16] = {{.image = &ef_image_glu, .name = "ef_glu_f16"},
                {.image = &ef_image_glu, .name = "ef_glu_gradient_f16"}},
    [EF_F64] = {{.image = &ef_image_glu, .name = "ef_glu_f64"},
                {.image = &ef_image_glu, .name = "ef_glu_gradient_f64"}},
};

/* An index into `kernels`. */
static ef_dtype choose_kernel(const ef_operand_table *table, ef_extents extents) {
    const ef_dtype dtype = table->at[EF_GLU_GATE].dtype;
    bool whole =
        table->outer_axes == 0 && extents.columns * ef_element_size(dtype) % EF_VECTOR_BYTES == 0;
    for (int slot = 0; slot < EF_GLU_SLOTS; slot++) {
        const ef_matrix matrix = table->at[slot];
        if (matrix.dtype == EF_F64) return EF_F64;
        if (ef_present(matrix))
            whole = whole && matrix.dtype == dtype && ef_rows_are_aligned(matrix, extents);
    }
    return whole ? dtype : 0;
}

void ef_cuda_glu(ef_call *call, const ef_glu_problem *glu) {
    ef_glu_parameters parameters = {
        .columns = glu->extents.columns,
        .rows = ef_divisor_of(glu->extents.rows),
        .activation = glu->activation,
        .leader = EF_GLU_Y,
        .add_dvalue = glu->add_dvalue,
        .add_dgate = glu->add_dgate,
        .operands.at = {[EF_GLU_VALUE] = glu->value,
                        [EF_GLU_GATE] = glu->gate,
                        [EF_GLU_DY] = glu->dy,
                        [EF_GLU_Y] = glu->y,
                        [EF_GLU_DVALUE] = glu->dvalue,
                        [EF_GLU_DGATE] = glu->dgate},
    };
    ef_operand_table *table = &parameters.operands;
    ef_extents extents = glu->extents;
    ef_finish_table(table, glu->space, &extents);
    while (parameters.leader < EF_GLU_DGATE && !ef_present(table->at[parameters.leader]))
        parameters.leader++;

    const ef_dtype kind = choose_kernel(table, extents);
    parameters.peels = ef_should_peel(table->at[parameters.leader], extents);
    parameters.row_chunks =
        ef_divisor_of(kind == EF_F32 ? extents.columns / (EF_VECTOR_BYTES / (int)sizeof(float))
                                     : ef_count_chunks(extents.columns, parameters.peels));
    parameters.chunks = extents.batch * extents.rows * parameters.row_chunks.value;
    /* A grid holds 2^39 threads, which is more than any GPU holds outputs. */
    ef_cuda_launch(
        call, &kernels[kind][ef_present(glu->dy)],
        ef_early_grid_for(ef_divide_up(parameters.chunks, EF_TILE_THREADS), EF_TILE_THREADS),
        &parameters);
}
