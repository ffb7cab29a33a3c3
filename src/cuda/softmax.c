/* Launches a softmax, or its gradient. */

#include "cuda/rows.h"
#include "cuda/softmax_plan.h"

extern ef_cuda_image ef_image_softmax, ef_image_softmax_gradient;

#define TILE_KERNEL(operation, element)                                                            \
    {                                                                                              \
        .image = &ef_image_##operation, .name = "ef_" #operation "_" #element,                     \
        .shared_bytes = EF_SOFTMAX_SHARED_BYTES, .wide_clusters = true                             \
    }
#define ROW_KERNEL(operation, element)                                                             \
    { .image = &ef_image_##operation, .name = "ef_" #operation "_rows_" #element }

/* By the dtype of the tile, then forward and backward. */
static ef_cuda_kernel tile_kernels[][2] = {
    [EF_F32] = {TILE_KERNEL(softmax, f32), TILE_KERNEL(softmax_gradient, f32)},
    [EF_BF16] = {TILE_KERNEL(softmax, bf16), TILE_KERNEL(softmax_gradient, bf16)},
    [EF_F16] = {TILE_KERNEL(softmax, f16), TILE_KERNEL(softmax_gradient, f16)},
    [EF_F64] = {TILE_KERNEL(softmax, f64), TILE_KERNEL(softmax_gradient, f64)},
};

/* Those that hold rows in registers: first for any operands, then for plain ones by dtype. Then
 * forward, backward, and forward for threads that hold more than they could backward. */
static ef_cuda_kernel row_kernels[][3] = {
    {ROW_KERNEL(softmax, any), ROW_KERNEL(softmax_gradient, any)},
    [EF_F32] = {ROW_KERNEL(softmax, f32), ROW_KERNEL(softmax_gradient, f32),
                ROW_KERNEL(softmax, long_f32)},
    [EF_BF16] = {ROW_KERNEL(softmax, bf16), ROW_KERNEL(softmax_gradient, bf16),
                 ROW_KERNEL(softmax, long_bf16)},
    [EF_F16] = {ROW_KERNEL(softmax, f16), ROW_KERNEL(softmax_gradient, f16),
                ROW_KERNEL(softmax, long_f16)},
};

enum {
    ROW_BLOCK_THREADS = 128,
    MIN_PLAIN_ROW = 2 * EF_CHUNK, /* shorter ones leave half of each share empty */
};

static ef_factor factor_of(double value) { return (ef_factor){value, (float)value}; }

/* A positive scale of ordinary size keeps the maximum where it is, and overflows nothing that is
 * derived from it. So the tile can hold x itself. */
static bool may_scale_late(double scale) { return scale >= 0x1p-20 && scale <= 0x1p20; }

static void set_scale(ef_softmax_parameters *parameters, double scale, bool late) {
    late = late && may_scale_late(scale) && !ef_present(parameters->operands.at[EF_SOFTMAX_BIAS]);
    parameters->scale = factor_of(late ? 1 : scale);
    parameters->late_scale = factor_of(late ? scale : 1);
}

/* The tile has 16 bits only if that rounds no input, and the result just once. */
static ef_dtype choose_element(const ef_softmax_parameters *parameters) {
    const ef_matrix *operands = parameters->operands.at;
    const ef_dtype own = operands[EF_SOFTMAX_X].dtype;
    bool exact =
        parameters->scale.f64 == 1 && !ef_present(operands[EF_SOFTMAX_BIAS]) && !parameters->add;
    for (int slot = 0; slot < EF_SOFTMAX_SLOTS; slot++) {
        const ef_dtype dtype = operands[slot].dtype;
        if (dtype == EF_F64) return EF_F64;
        if (slot == EF_SOFTMAX_RESULT || slot == EF_SOFTMAX_DY)
            exact = exact && (!dtype || dtype == own);
    }
    return exact ? own : EF_F32;
}

static bool is_plain(const ef_softmax_parameters *parameters, ef_dtype element, int slot) {
    const ef_matrix matrix = parameters->operands.at[slot];
    return !ef_present(matrix) ||
           (matrix.dtype == element && ef_rows_are_aligned(matrix, parameters->extents));
}

/* Returns false, having done nothing, unless the rows are whole vectors and fit in registers. */
static bool launch_rows(ef_call *call, ef_softmax_parameters *parameters, ef_dtype element,
                        bool backward) {
    const ef_extents extents = parameters->extents;
    const ef_matrix x = parameters->operands.at[EF_SOFTMAX_X],
                    result = parameters->operands.at[EF_SOFTMAX_RESULT];
    const int64_t most = EF_SOFTMAX_HELD / (backward ? 2 : 1);
    if (!parameters->sums || parameters->add || element == EF_F64 ||
        parameters->operands.outer_axes || extents.columns % EF_CHUNK != 0 ||
        extents.columns > most * EF_SOFTMAX_MAX_THREADS ||
        extents.batch * extents.rows > INT32_MAX || x.column_stride != 1 ||
        !is_plain(parameters, result.dtype, EF_SOFTMAX_RESULT))
        return false;
    const bool plain = extents.batch == 1 && !parameters->scores && !parameters->masks_result &&
                       is_plain(parameters, element, EF_SOFTMAX_X) &&
                       is_plain(parameters, element, EF_SOFTMAX_DY) &&
                       is_plain(parameters, element, EF_SOFTMAX_RESULT);
    if (plain && extents.columns < MIN_PLAIN_ROW) return false;

    /* Four lanes at least, if there is work for them, so that together they cover two sectors. */
    const int64_t chunks = extents.columns / EF_CHUNK;
    const int bits = (int)ef_max(ef_bits_for(ef_divide_up(extents.columns, most)),
                                 ef_min(ef_floor_bits(chunks / 2), 2));

    const int64_t threads = ef_max(INT64_C(1) << bits, ROW_BLOCK_THREADS);
    const int64_t blocks = ef_divide_up(extents.batch * extents.rows, threads >> bits);

    parameters->layout.length = (int32_t)extents.columns;
    parameters->teams.rank_bits = bits;
    parameters->teams.count = (int32_t)(threads >> bits);
    parameters->teams.held = (int32_t)(ef_divide_up(chunks, INT64_C(1) << bits) * EF_CHUNK);
    parameters->jobs = extents.batch * extents.rows;
    parameters->row_tiles = ef_divisor_of(extents.rows);
    const int kind = plain && parameters->teams.held > EF_SOFTMAX_HELD / 2 ? 2 : backward;
    ef_cuda_launch(call, &row_kernels[plain ? element : 0][kind],
                   ef_early_grid_for(blocks, (int32_t)threads), parameters);
    return true;
}

static void launch_tiles(ef_call *call, ef_softmax_parameters *parameters, ef_dtype element,
                         bool backward) {
    ef_softmax_planner planner = {.parameters = parameters,
                                  .element = element,
                                  .inputs =
                                      ef_present(parameters->operands.at[EF_SOFTMAX_DY]) ? 2 : 1,
                                  .copyable = 1U << EF_SOFTMAX_DY,
                                  .size = ef_element_size(element),
                                  .width = EF_VECTOR_BYTES / ef_element_size(element)};
    if (!parameters->scores) planner.copyable |= 1U << EF_SOFTMAX_X;
    if (!parameters->masks_result && !parameters->add) planner.copyable |= 1U << EF_SOFTMAX_RESULT;
    const ef_softmax_plan plan = ef_plan_softmax(call, &planner);

    const int64_t used = call->used;
    if (parameters->meeting == EF_MEET_IN_MEMORY) {
        const int64_t counter_bytes = plan.grid.blocks / planner.parts * (int64_t)sizeof(uint32_t);
        parameters->counters = ef_take(call, counter_bytes);
        parameters->mailboxes = ef_take(call, plan.mailbox_bytes);
        ef_cuda_fill(call, parameters->counters, 0, counter_bytes);
    }
    ef_cuda_launch(call, &tile_kernels[element][backward], plan.grid, parameters);
    call->used = used;
}

static void launch(ef_call *call, ef_softmax_parameters *parameters, const struct ef_space *space,
                   bool backward) {
    ef_finish_table(&parameters->operands, space, &parameters->extents);
    const ef_matrix *operands = parameters->operands.at;
    parameters->scores = parameters->scores &&
                         (parameters->scale.f64 != 1 || ef_present(operands[EF_SOFTMAX_BIAS]) ||
                          ef_present(operands[EF_SOFTMAX_MASK]));
    const ef_dtype element = choose_element(parameters);
    if (!launch_rows(call, parameters, element, backward))
        launch_tiles(call, parameters, element, backward);
}

void ef_cuda_softmax(ef_call *call, const ef_softmax_problem *softmax) {
    const ef_normalization *options = &softmax->normalization;
    const bool given = softmax->lse_is_given;
    ef_softmax_parameters parameters = {
        .extents = softmax->extents,
        .prepares = given,
        .sums = !given,
        .records = !given && ef_present(options->lse),
        .log = options->log,
        .zero_masked_rows = options->zero_masked_rows,
        .lse_is_given = given,
        .scores = true,
        .operands.at = {[EF_SOFTMAX_X] = softmax->x,
                        [EF_SOFTMAX_BIAS] = softmax->scoring.bias,
                        [EF_SOFTMAX_MASK] = softmax->scoring.mask,
                        [EF_SOFTMAX_RESULT] = softmax->y,
                        [EF_SOFTMAX_LSE] = options->lse,
                        [EF_SOFTMAX_LSE_REMAINDER] = options->lse_remainder},
    };
    /* A given lse is in the units of z. A log-softmax must not overflow before it is scaled down.
     */
    const double scale = softmax->scoring.scale;
    set_scale(&parameters, scale, !given && (scale >= 1 || !options->log));
    launch(call, &parameters, softmax->space, false);
}

void ef_cuda_softmax_gradient(ef_call *call, const ef_softmax_gradient *gradient) {
    const bool given = gradient->lse_is_given, has_dlse = ef_present(gradient->dlse);
    ef_softmax_parameters parameters = {
        .extents = gradient->extents,
        .dx_scale = factor_of(gradient->dx_scale),
        .prepares = given || has_dlse || ef_present(gradient->lse),
        .sums = given ? has_dlse : ef_present(gradient->dy),
        .records = given && has_dlse,
        .log = gradient->log,
        .lse_is_given = given,
        .add = gradient->add,
        .add_dlse = gradient->add_dlse,
        .scores = ef_present(gradient->lse),
        .masks_result = ef_present(gradient->scoring.mask),
        .operands.at = {[EF_SOFTMAX_X] = gradient->source,
                        [EF_SOFTMAX_BIAS] = gradient->scoring.bias,
                        [EF_SOFTMAX_MASK] = gradient->scoring.mask,
                        [EF_SOFTMAX_RESULT] = gradient->dx,
                        [EF_SOFTMAX_LSE] = gradient->lse,
                        [EF_SOFTMAX_LSE_REMAINDER] = gradient->lse_remainder,
                        [EF_SOFTMAX_DY] = gradient->dy,
                        [EF_SOFTMAX_DLSE] = gradient->dlse},
    };
    set_scale(&parameters, gradient->scoring.scale, true);
    launch(call, &parameters, gradient->space, true);
}
