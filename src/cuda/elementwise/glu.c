/* Plans a GLU, with or without its gradients. */
#include <stdlib.h>

#include "cuda/common/tiling.h"
#include "cuda/elementwise/glu_parameters.h"
#include "cuda/primitives.h"

extern ef_cuda_image ef_image_elementwise_glu;

/* Forward and backward. */
#define BOTH(suffix)                                                                               \
    {                                                                                              \
        {.image = &ef_image_elementwise_glu, .name = "ef_glu_" #suffix}, {                         \
            .image = &ef_image_elementwise_glu, .name = "ef_glu_gradient_" #suffix                 \
        }                                                                                          \
    }

/* First for any operands but f64, then by dtype. Those of f64 take any operands too; the others
 * take whole, aligned vectors of their dtype. */
static ef_cuda_kernel kernels[][2] = {BOTH(any), [EF_F32] = BOTH(f32), [EF_BF16] = BOTH(bf16),
                                      [EF_F16] = BOTH(f16), [EF_F64] = BOTH(f64)};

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

/* Returns false, having done nothing, unless the operands have dense rows of one dtype. */
static bool launch_tiles(ef_call *call, const ef_glu_parameters *glu, ef_extents extents) {
    static ef_cuda_kernel words[][2] = {
        [EF_F32] = BOTH(words_f32), [EF_BF16] = BOTH(words_bf16), [EF_F16] = BOTH(words_f16)};
    static ef_cuda_kernel singles[][2] = {
        [EF_BF16] = BOTH(singles_bf16), [EF_F16] = BOTH(singles_f16)};
    const ef_matrix *matrices = glu->operands.at;
    const ef_dtype dtype = matrices[EF_GLU_GATE].dtype;
    const int64_t size = ef_element_size(dtype);
    const bool backward = ef_present(matrices[EF_GLU_DY]);
    if (glu->operands.outer_axes > 0 || glu->add_dvalue || glu->add_dgate ||
        (backward && ef_present(matrices[EF_GLU_Y])))
        return false;

    /* The kernel's offsets have 32 bits, and a tile skips a gap for each row that it goes on into.
     */
    const int64_t most_gap =
        INT32_MAX / ((int64_t)EF_CHUNK * EF_TILE_THREADS / extents.columns + 2);
    int64_t offsets = extents.columns;
    for (int slot = 0; slot < EF_GLU_SLOTS; slot++) {
        const ef_matrix matrix = matrices[slot];
        if (!ef_present(matrix)) continue;
        if (matrix.dtype != dtype || (matrix.column_stride != 1 && extents.columns > 1) ||
            llabs(matrix.row_stride - extents.columns) > most_gap)
            return false;
        offsets |= (int64_t)((uintptr_t)matrix.data / (size_t)size) | matrix.row_stride |
                   matrix.batch_stride;
    }
    const int64_t width = size == 2 && offsets % 2 == 0 ? 2 : 1;
    const int64_t tile = (size == 4 ? EF_GLU_FLOATS : EF_CHUNK / width) * EF_TILE_THREADS;
    const int64_t row_pieces = extents.columns / width, pieces = extents.rows * row_pieces;
    const int64_t tiles = ef_divide_up(pieces, tile), period = ef_min(row_pieces, tile);
    if (pieces > INT32_MAX - tile || tiles * extents.batch > INT32_MAX ||
        (extents.batch > 1 && pieces < tile))
        return false;

    ef_glu_tiles parameters = {*glu, ef_divisor_of(tiles), ef_small_divisor_of(period)};
    parameters.glu.row_chunks = ef_divisor_of(row_pieces);
    parameters.glu.chunks = pieces;
    ef_cuda_launch(call, &(width * size == 4 ? words : singles)[dtype][backward],
                   ef_pdl_grid_for(tiles * extents.batch, EF_TILE_THREADS), &parameters);
    return true;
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
    if (!kind && launch_tiles(call, &parameters, extents)) return;
    parameters.peels = ef_should_peel(table->at[parameters.leader], extents);
    parameters.row_chunks =
        ef_divisor_of(kind == EF_F32 ? extents.columns / (EF_VECTOR_BYTES / (int)sizeof(float))
                                     : ef_count_chunks(extents.columns, parameters.peels));
    parameters.chunks = extents.batch * extents.rows * parameters.row_chunks.value;
    /* A grid holds 2^39 threads, which is more than any GPU holds outputs. */
    ef_cuda_launch(
        call, &kernels[kind][ef_present(glu->dy)],
        ef_pdl_grid_for(ef_divide_up(parameters.chunks, EF_TILE_THREADS), EF_TILE_THREADS),
        &parameters);
}
