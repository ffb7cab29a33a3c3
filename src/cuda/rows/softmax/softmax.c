/* Launches a softmax, or its gradient. */

#include "cuda/primitives.h"
#include "cuda/rows/softmax/mixed.h"
#include "cuda/rows/softmax/plan.h"
#include "cuda/runtime/context.h"

extern ef_cuda_image ef_image_rows_softmax_softmax, ef_image_rows_softmax_softmax_gradient;

/* Forward and backward. */
#define TILE_KERNELS(suffix)                                                                       \
    { TILE_KERNEL(softmax, suffix), TILE_KERNEL(softmax_gradient, suffix) }
#define TILE_KERNEL(operation, suffix)                                                             \
    {                                                                                              \
        .image = &ef_image_rows_softmax_##operation, .name = "ef_" #operation "_" #suffix,         \
        .shared_bytes = EF_SOFTMAX_SHARED_BYTES, .wide_clusters = true                             \
    }
#define ROW_KERNEL(operation, element)                                                             \
    { .image = &ef_image_rows_softmax_##operation, .name = "ef_" #operation "_rows_" #element }

typedef enum tile_kind { ANY_TILE, PLAIN_ALONG, PLAIN_ACROSS, STAGED_ROWS, TILE_KINDS } tile_kind;

/* By the dtype of the tile. */
static ef_cuda_kernel tile_kernels[][TILE_KINDS][2] = {
    [EF_F32] = {TILE_KERNELS(f32), TILE_KERNELS(along_f32), TILE_KERNELS(across_f32),
                TILE_KERNELS(staged_f32)},
    [EF_BF16] = {TILE_KERNELS(bf16), TILE_KERNELS(along_bf16), TILE_KERNELS(across_bf16),
                 TILE_KERNELS(staged_bf16)},
    [EF_F16] = {TILE_KERNELS(f16), TILE_KERNELS(along_f16), TILE_KERNELS(across_f16),
                TILE_KERNELS(staged_f16)},
    [EF_F64] = {TILE_KERNELS(f64)},
};

/* By whether a team is a part of a warp. */
static ef_cuda_kernel mixed_kernels[][2] = {TILE_KERNELS(mixed), TILE_KERNELS(mixed_short)};

static ef_cuda_kernel merge_kernels[] = TILE_KERNELS(merge);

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
    MIN_PLAIN_ROW = 3 * EF_CHUNK, /* shorter ones are faster staged, */
    MAX_PLAIN_ROW = 4096,         /* and longer ones as tiles, */
    RESIDENT_LONG_ROWS = 4,       /* unless there are at most this many for each multiprocessor */
    MIN_MIXED_ROW = 128,          /* shorter ones are faster in registers, if they can go there */
    STAGED_BYTES = 27 << 10,      /* of a block, over all inputs */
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
    const bool many =
        extents.rows > (int64_t)RESIDENT_LONG_ROWS * ef_cuda_device_of(call)->multiprocessors;
    if (plain && (extents.columns < MIN_PLAIN_ROW || (extents.columns > MAX_PLAIN_ROW && many)))
        return false;

    /* Four lanes at least, if there is work for them, so that together they cover two sectors. */
    const int64_t chunks = extents.columns / EF_CHUNK;
    const int bits = (int)ef_max(ef_bits_for(ef_divide_up(extents.columns, most)),
                                 ef_min(ef_floor_bits(chunks / 2), 2));

    const int64_t threads = ef_max(INT64_C(1) << bits, EF_SOFTMAX_ROW_THREADS);
    const int64_t blocks = ef_divide_up(extents.batch * extents.rows, threads >> bits);

    parameters->layout.length = (int32_t)extents.columns;
    parameters->teams.rank_bits = bits;
    parameters->teams.count = (int32_t)(threads >> bits);
    parameters->teams.held = (int32_t)(ef_divide_up(chunks, INT64_C(1) << bits) * EF_CHUNK);
    parameters->jobs = extents.batch * extents.rows;
    parameters->row_tiles = ef_divisor_of(extents.rows);
    const int kind = plain && parameters->teams.held > EF_SOFTMAX_HELD / 2 ? 2 : backward;
    ef_cuda_launch(call, &row_kernels[plain ? element : 0][kind],
                   ef_pdl_grid_for(blocks, (int32_t)threads), parameters);
    return true;
}

/* Returns false, having done nothing, to decline. */
static bool launch_mixed(ef_call *call, ef_softmax_parameters *parameters, bool backward) {
    ef_cuda_grid grid;
    if (!ef_plan_mixed_softmax(call, parameters, backward, &grid)) return false;
    const bool is_short = parameters->teams.rank_bits < EF_WARP_BITS;
    ef_cuda_launch(call, &mixed_kernels[is_short][backward], grid, parameters);
    return true;
}

/* Whether the slot is absent, or its rows follow each other, from as far past a vector as those of
 * x. */
static bool is_one_run(const ef_softmax_parameters *parameters, ef_dtype element, int slot) {
    const ef_matrix matrix = parameters->operands.at[slot];
    const uintptr_t x = (uintptr_t)parameters->operands.at[EF_SOFTMAX_X].data;
    if (!ef_present(matrix)) return true;
    return matrix.dtype == element && matrix.column_stride == 1 &&
           matrix.row_stride == parameters->extents.columns &&
           ((uintptr_t)matrix.data ^ x) % EF_VECTOR_BYTES == 0;
}

/* Whether the rows are one run of words, but for an odd element each, and fit in registers. */
static bool may_stage(const ef_softmax_parameters *parameters, ef_dtype element, int64_t inputs) {
    const ef_extents extents = parameters->extents;
    const ef_matrix *operands = parameters->operands.at;
    if (!parameters->sums || parameters->add || parameters->scores || parameters->masks_result ||
        element == EF_F64 || extents.batch != 1 || extents.rows > INT32_MAX || extents.columns < 2)
        return false;
    const int64_t odd = ef_element_size(element) == 2 && extents.columns % 2;
    return extents.columns - odd <= EF_SOFTMAX_HELD / inputs * EF_SOFTMAX_ROW_THREADS &&
           (odd || (uintptr_t)operands[EF_SOFTMAX_X].data % 4 == 0) &&
           is_one_run(parameters, element, EF_SOFTMAX_X) &&
           is_one_run(parameters, element, EF_SOFTMAX_DY) &&
           is_one_run(parameters, element, EF_SOFTMAX_RESULT);
}

static void form_staged_teams(ef_softmax_parameters *parameters, int64_t size, int64_t inputs) {
    ef_softmax_teams *teams = &parameters->teams;
    const int64_t columns = parameters->extents.columns, width = size == 2 ? 2 : 1,
                  words = columns / width;
    const int bits = ef_bits_for(ef_divide_up(words * width, EF_SOFTMAX_HELD / inputs));
    const bool tiny = size == 2 && (columns <= 5 || columns == 16) && !parameters->prepares &&
                      !parameters->records &&
                      (uintptr_t)parameters->operands.at[EF_SOFTMAX_X].data % EF_VECTOR_BYTES == 0;
    teams->method = tiny ? EF_HOLD_ROWS : EF_HOLD_VECTORS;
    teams->rank_bits = bits;
    teams->count = EF_SOFTMAX_ROW_THREADS >> bits;
    teams->held = (int32_t)(ef_divide_up(words, INT64_C(1) << bits) * width);
    if (bits >= EF_WARP_BITS) return;

    /* At best, the teams of a warp start an odd multiple of their own words apart. */
    const int64_t spacing = (INT64_C(4) << bits) / ef_alignment(columns * size, INT64_C(4) << bits);
    teams->spacing_bits = ef_bits_for(ef_min(spacing, EF_SOFTMAX_ROW_THREADS >> EF_WARP_BITS));
}

static void launch_staged(ef_call *call, ef_softmax_parameters *parameters, ef_dtype element,
                          bool backward) {
    const ef_extents extents = parameters->extents;
    const int64_t inputs = backward ? 2 : 1, size = ef_element_size(element);
    form_staged_teams(parameters, size, inputs);

    /* A small problem gets short runs, so that every multiprocessor has some. */
    const int64_t teams = parameters->teams.count, bytes = extents.columns * size;
    const int64_t fair_turns = extents.rows / teams / ef_cuda_device_of(call)->multiprocessors / 2;
    const int64_t rows =
        teams * ef_max(ef_min(STAGED_BYTES / (inputs * teams * bytes), fair_turns), 1);
    const int64_t room = ef_round_up(rows * bytes + EF_VECTOR_BYTES, EF_BANK_BYTES);
    parameters->jobs = extents.rows;
    parameters->layout.length = (int32_t)extents.columns;
    parameters->layout.lines = (int32_t)rows;
    parameters->layout.size = (int32_t)(room / size);
    ef_find_end(parameters, EF_SOFTMAX_X, extents);
    if (backward) ef_find_end(parameters, EF_SOFTMAX_DY, extents);

    ef_cuda_grid grid = ef_pdl_grid_for(ef_divide_up(extents.rows, rows), EF_SOFTMAX_ROW_THREADS);
    grid.shared_bytes = (int32_t)(inputs * room);
    ef_cuda_launch(call, &tile_kernels[element][STAGED_ROWS][backward], grid, parameters);
}

/* Between the two launches of EF_MEET_LATER. */
static void launch_merge(ef_call *call, ef_softmax_parameters parameters, bool backward) {
    ef_set_softmax_threads(&parameters, EF_SOFTMAX_MERGING_THREADS);
    const int64_t bands = parameters.jobs / parameters.parts.value;
    ef_cuda_launch(call, &merge_kernels[backward], ef_pdl_grid_for(bands, parameters.threads),
                   &parameters);
}

static void open_shortcut(ef_call *call, ef_softmax_parameters *parameters, char *memory) {
    const int64_t words = 1 + parameters->jobs / parameters->parts.value;
    uint32_t *const counts = (uint32_t *)(void *)memory;
    parameters->shortcut = (ef_softmax_shortcut){counts, counts + 1, (bool *)(counts + words)};
    ef_cuda_fill(call, counts, 0, words);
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
    ef_softmax_plan plan = ef_plan_softmax(call, &planner);

    const tile_kind kind = !planner.plain              ? ANY_TILE
                           : parameters->layout.across ? PLAIN_ACROSS
                                                       : PLAIN_ALONG;
    ef_cuda_kernel *kernel = &tile_kernels[element][kind][backward];

    const int64_t used = call->used;
    if (plan.mailbox_bytes) parameters->mailboxes = ef_take(call, plan.mailbox_bytes);
    if (parameters->meeting == EF_MEET_LATER) {
        /* Whether a tile is plain depends on addresses, on which the workspace must not. */
        char *const spare = ef_take(call, plan.mailbox_bytes + (int64_t)sizeof(uint32_t));
        if (kind == PLAIN_ALONG) open_shortcut(call, parameters, spare);
        ef_cuda_launch(call, kernel, plan.grid, parameters);
        if (parameters->merges) launch_merge(call, *parameters, backward);
        parameters->meeting = EF_MET_EARLIER;
        /* This launch then mostly has nothing to do. */
        if (kind == PLAIN_ALONG)
            plan.grid.blocks = parameters->blocks =
                (int32_t)ef_min(plan.grid.blocks, 2 * (int64_t)call->multiprocessors);
    }
    ef_cuda_launch(call, kernel, plan.grid, parameters);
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
    const bool is_short = parameters->extents.columns < MIN_MIXED_ROW;
    if (is_short && launch_rows(call, parameters, element, backward)) return;
    if (element != EF_F64 && launch_mixed(call, parameters, backward)) return;
    if (!is_short && launch_rows(call, parameters, element, backward)) return;
    if (may_stage(parameters, element, backward ? 2 : 1))
        launch_staged(call, parameters, element, backward);
    else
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
