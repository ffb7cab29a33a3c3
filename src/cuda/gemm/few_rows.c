/* Plans and launches the GEMMs of few rows. */
#include <stdlib.h>

#include "cuda/common/tiling.h"
#include "cuda/gemm/few_rows_parameters.h"
#include "cuda/primitives.h"
#include "cuda/runtime/context.h"

extern ef_cuda_image ef_image_gemm_few_rows, ef_image_gemm_sm80_few_rows;

/* A tile for which kernels are built. */
typedef struct variant {
    int32_t tile_m, tile_n, resident;
    ef_cuda_kernel bf16, f16, with_norm;
} variant;

#define KERNEL(file, m, n, suffix)                                                                 \
    { .image = &ef_image_gemm_##file, .name = "mma_few_rows_" #m "x" #n suffix }
#define VARIANT(file, m, n, steps, resident)                                                       \
    {m,                                                                                            \
     n,                                                                                            \
     resident,                                                                                     \
     KERNEL(file, m, n, "_bf16"),                                                                  \
     KERNEL(file, m, n, "_f16"),                                                                   \
     KERNEL(file, m, n, "_norm_bf16")},
#define FOR_ANY_GPU(...) VARIANT(few_rows, __VA_ARGS__)
#define FOR_RTX(...) VARIANT(sm80_few_rows, __VA_ARGS__)

static variant variants[] = {EF_FEW_ROWS_TILES(FOR_ANY_GPU) EF_SM80_FEW_ROWS_TILES(FOR_RTX)};

static bool has_rows(ef_matrix matrix, ef_dtype dtype) {
    return matrix.dtype == dtype && matrix.column_stride == 1 &&
           llabs(matrix.row_stride) < INT32_MAX / 2;
}

static bool has_aligned_rows(ef_matrix matrix, ef_dtype dtype) {
    return has_rows(matrix, dtype) && matrix.row_stride % EF_CHUNK == 0 &&
           (uintptr_t)matrix.data % EF_VECTOR_BYTES == 0;
}

static ef_rows rows_of(ef_matrix matrix) {
    return (ef_rows){ef_present(matrix) ? matrix.data : NULL, (int32_t)(2 * matrix.row_stride)};
}

static bool is_whole(int64_t extent) {
    return extent % EF_FEW_ROWS_STEP_K == 0 && extent < 1 << 28;
}

static bool suits(const ef_few_rows *problem) {
    const ef_dtype dtype = problem->dtype;
    for (const ef_few_rows_part *part = problem->parts; part < problem->parts + problem->part_count;
         part++)
        if (!is_whole(part->columns) || !has_aligned_rows(part->weight, dtype) ||
            (ef_present(part->bias) && !has_rows(part->bias, dtype)))
            return false;
    return ef_element_size(dtype) == 2 && is_whole(problem->k) &&
           (problem->normalizes || has_aligned_rows(problem->x, dtype)) &&
           has_rows(problem->y, dtype) &&
           (!ef_present(problem->residual) || has_rows(problem->residual, dtype));
}

/* The kernel rounds x * gain before it knows the rate, and only bf16 has the range for that. */
static bool can_fold_norm(const ef_few_rows *problem) {
    const ef_norm_rule *rule = &problem->rule;
    return problem->dtype == EF_BF16 && has_aligned_rows(problem->x, EF_BF16) &&
           has_aligned_rows(rule->weight, EF_BF16) && ef_is_plain_rms(rule);
}

static ef_matrix normalize(ef_call *call, const ef_few_rows *problem) {
    const ef_matrix normed =
        ef_take_matrix(call, (ef_extents){1, problem->rows, problem->k}, problem->dtype);
    ef_cuda_norm(call, &(ef_norm_problem){problem->rows, problem->k, problem->x, .y = normed,
                                          .rule = problem->rule, .dropout.scale = 1, .scale = 1});
    return normed;
}

static int64_t count_weight_rows(const ef_few_rows *problem) {
    int64_t rows = 0;
    for (int i = 0; i < problem->part_count; i++) rows += problem->parts[i].columns;
    return rows;
}

/* Past 16 rows the kernel saves launches, but streams more slowly than a tiled GEMM. */
static bool repays(const ef_few_rows *problem) {
    return problem->rows <= 16 || count_weight_rows(problem) * problem->k <= 1 << 26;
}

/* Wide tiles read x less often. Narrow ones keep more loads in flight, if they all run at once. */
static variant *choose_variant(const ef_few_rows *problem, int64_t multiprocessors) {
    variant *narrow = variants;
    while (narrow->tile_m < problem->rows) narrow++;
    const int64_t tiles = count_weight_rows(problem) / narrow->tile_n;
    return tiles <= narrow->resident * multiprocessors ? narrow : narrow + 1;
}

/* Up to two waves of CTAs, with equal shares of the tiles. */
static int64_t count_ctas(int64_t tiles, int64_t wave) {
    return ef_divide_up(tiles, ef_max(ef_divide_up(tiles, 2 * wave), 1));
}

/* Gives the number of tiles. */
static int32_t list_parts(const ef_few_rows *problem, int tile_n,
                          ef_few_rows_parameters *parameters) {
    int32_t tiles = 0;
    for (int i = 0; i < problem->part_count; i++) {
        const ef_few_rows_part *part = &problem->parts[i];
        parameters->weights[i] = rows_of(part->weight);
        parameters->biases[i] = rows_of(part->bias).data;
        parameters->has_bias |= ef_present(part->bias);
        if (problem->gated && i > 0) continue;
        parameters->first_tiles[i] = tiles;
        tiles += (int32_t)(part->columns / (tile_n >> problem->gated));
    }
    return tiles;
}

bool ef_stream_weights(ef_call *call, const ef_few_rows *problem, int most_rows) {
    if (problem->rows > most_rows || !suits(problem) || !repays(problem)) return false;
    const int64_t multiprocessors = ef_cuda_device_of(call)->multiprocessors;
    variant *const built = choose_variant(problem, multiprocessors);
    const int64_t used = call->used;
    const bool folds = problem->normalizes && can_fold_norm(problem);
    ef_few_rows_parameters parameters = {
        .rows = (int32_t)problem->rows,
        .k = (int32_t)problem->k,
        .x = rows_of(problem->normalizes && !folds ? normalize(call, problem) : problem->x),
        .residual = rows_of(problem->residual),
        .y = rows_of(problem->y),
        .gain = problem->rule.weight.data,
        .first_tiles = {0, INT32_MAX, INT32_MAX},
        .activation = problem->activation,
        .scale = (float)problem->scale,
        .epsilon = (float)problem->rule.epsilon,
        .inverse_k = 1 / (float)problem->k,
        .gated = problem->gated,
        .unit_offset = problem->rule.unit_offset,
        .starts_early = problem->follows_another};
    parameters.tiles = list_parts(problem, built->tile_n, &parameters);
    ef_cuda_kernel *const kernel = folds                       ? &built->with_norm
                                   : problem->dtype == EF_BF16 ? &built->bf16
                                                               : &built->f16;
    const int64_t ctas = count_ctas(parameters.tiles, built->resident * multiprocessors);
    ef_cuda_launch(call, kernel, ef_pdl_grid_for(ctas, EF_FEW_ROWS_THREADS), &parameters);
    call->used = used;
    return true;
}
