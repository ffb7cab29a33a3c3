#include "cuda/rows/engine/engine.h"

#include "cuda/rows/engine/mixed.h"
#include "cuda/rows/engine/plan.h"
#include "cuda/runtime/context.h"

enum {
    MIN_PLAIN_ROW = 3 * EF_CHUNK, /* shorter ones are faster staged, */
    MAX_PLAIN_ROW = 4096,         /* and longer ones as tiles, */
    RESIDENT_LONG_ROWS = 4,       /* unless there are at most this many for each multiprocessor */
    MIN_MIXED_ROW = 128,          /* shorter ones are faster in registers, if they can go there */
    STAGED_BYTES = 27 << 10,      /* of a block, over all inputs */
};

/* The tile has 16 bits only if that rounds no input, and the result just once. */
static ef_dtype choose_element(const ef_row_parameters *parameters) {
    const ef_matrix *operands = parameters->operands.at;
    const ef_dtype own = operands[EF_ROW_X].dtype;
    bool exact =
        parameters->scale.f64 == 1 && !ef_present(operands[EF_ROW_BIAS]) && !parameters->add;
    for (int slot = 0; slot < EF_TABLE_SLOTS; slot++) {
        const ef_dtype dtype = operands[slot].dtype;
        if (dtype == EF_F64) return EF_F64;
        if (slot == EF_ROW_RESULT || slot == EF_ROW_X2) exact = exact && (!dtype || dtype == own);
    }
    return exact ? own : EF_F32;
}

static bool is_plain(const ef_row_parameters *parameters, ef_dtype element, int slot) {
    const ef_matrix matrix = parameters->operands.at[slot];
    return !ef_present(matrix) ||
           (matrix.dtype == element && ef_rows_are_aligned(matrix, parameters->extents));
}

/* Returns false, having done nothing, unless the rows are whole vectors and fit in registers. */
static bool launch_in_registers(ef_call *call, ef_row_operation *operation,
                                ef_row_parameters *parameters, ef_dtype element) {
    const ef_extents extents = parameters->extents;
    const ef_matrix x = parameters->operands.at[EF_ROW_X],
                    result = parameters->operands.at[EF_ROW_RESULT];
    const int64_t most = EF_ROW_HELD / operation->inputs;
    if (!parameters->reduces || parameters->add || element == EF_F64 ||
        parameters->operands.outer_axes || extents.columns % EF_CHUNK != 0 ||
        extents.columns > most * EF_ROW_MAX_THREADS || extents.batch * extents.rows > INT32_MAX ||
        x.column_stride != 1 || !is_plain(parameters, result.dtype, EF_ROW_RESULT))
        return false;
    const bool plain = extents.batch == 1 && !parameters->transforms_x &&
                       !parameters->masks_result && is_plain(parameters, element, EF_ROW_X) &&
                       is_plain(parameters, element, EF_ROW_X2) &&
                       is_plain(parameters, element, EF_ROW_RESULT);
    const bool many =
        extents.rows > (int64_t)RESIDENT_LONG_ROWS * ef_cuda_device_of(call)->multiprocessors;
    if (plain && (extents.columns < MIN_PLAIN_ROW || (extents.columns > MAX_PLAIN_ROW && many)))
        return false;

    /* Four lanes at least, if there is work for them, so that together they cover two sectors. */
    const int64_t chunks = extents.columns / EF_CHUNK;
    const int bits = (int)ef_max(ef_bits_for(ef_divide_up(extents.columns, most)),
                                 ef_min(ef_floor_bits(chunks / 2), 2));

    const int64_t threads = ef_max(INT64_C(1) << bits, EF_ROW_BLOCK_THREADS);
    const int64_t blocks = ef_divide_up(extents.batch * extents.rows, threads >> bits);

    parameters->layout.length = (int32_t)extents.columns;
    parameters->mapping.group_bits = bits;
    parameters->mapping.rows = (int32_t)(threads >> bits);
    parameters->mapping.held = (int32_t)(ef_divide_up(chunks, INT64_C(1) << bits) * EF_CHUNK);
    parameters->work_items = extents.batch * extents.rows;
    parameters->row_tiles = ef_divisor_of(extents.rows);
    ef_cuda_kernel *const by_dtype = parameters->mapping.held > EF_ROW_HELD / 2
                                         ? operation->long_slices
                                         : operation->short_slices;
    ef_cuda_launch(call, plain ? &by_dtype[element] : &operation->any_slices,
                   ef_pdl_grid_for(blocks, (int32_t)threads), parameters);
    return true;
}

/* Returns false, having done nothing, to decline. */
static bool launch_mixed(ef_call *call, ef_row_operation *operation,
                         ef_row_parameters *parameters) {
    ef_cuda_grid grid;
    if (!ef_plan_mixed_rows(call, parameters, operation->inputs, &grid)) return false;
    const bool is_short = parameters->mapping.group_bits < EF_WARP_BITS;
    ef_cuda_launch(call, is_short ? &operation->mixed_short : &operation->mixed, grid, parameters);
    return true;
}

/* Whether the slot is absent, or its rows follow each other, from as far past a vector as those of
 * x. */
static bool is_one_run(const ef_row_parameters *parameters, ef_dtype element, int slot) {
    const ef_matrix matrix = parameters->operands.at[slot];
    const uintptr_t x = (uintptr_t)parameters->operands.at[EF_ROW_X].data;
    if (!ef_present(matrix)) return true;
    return matrix.dtype == element && matrix.column_stride == 1 &&
           matrix.row_stride == parameters->extents.columns &&
           ((uintptr_t)matrix.data ^ x) % EF_VECTOR_BYTES == 0;
}

/* Whether the rows are one run of words, but for an odd element each, and fit in registers. */
static bool may_stage(const ef_row_parameters *parameters, ef_dtype element, int64_t inputs) {
    const ef_extents extents = parameters->extents;
    const ef_matrix *operands = parameters->operands.at;
    if (!parameters->reduces || parameters->add || parameters->transforms_x ||
        parameters->masks_result || element == EF_F64 || extents.batch != 1 ||
        extents.rows > INT32_MAX || extents.columns < 2)
        return false;
    const int64_t odd = ef_element_size(element) == 2 && extents.columns % 2;
    return extents.columns - odd <= EF_ROW_HELD / inputs * EF_ROW_BLOCK_THREADS &&
           (odd || (uintptr_t)operands[EF_ROW_X].data % 4 == 0) &&
           is_one_run(parameters, element, EF_ROW_X) &&
           is_one_run(parameters, element, EF_ROW_X2) &&
           is_one_run(parameters, element, EF_ROW_RESULT);
}

static void map_staged_threads(ef_row_parameters *parameters, int64_t size, int64_t inputs) {
    ef_row_mapping *mapping = &parameters->mapping;
    const int64_t columns = parameters->extents.columns, width = size == 2 ? 2 : 1,
                  words = columns / width;
    const int bits = ef_bits_for(ef_divide_up(words * width, EF_ROW_HELD / inputs));
    const bool tiny = size == 2 && (columns <= 5 || columns == 16) && !parameters->prepares &&
                      !parameters->records &&
                      (uintptr_t)parameters->operands.at[EF_ROW_X].data % EF_VECTOR_BYTES == 0;
    mapping->method = tiny ? EF_HOLD_ROWS : EF_HOLD_VECTORS;
    mapping->group_bits = bits;
    mapping->rows = EF_ROW_BLOCK_THREADS >> bits;
    mapping->held = (int32_t)(ef_divide_up(words, INT64_C(1) << bits) * width);
    if (bits >= EF_WARP_BITS) return;

    /* At best, the rows of a warp start an odd multiple of their own words apart. */
    const int64_t spacing = (INT64_C(4) << bits) / ef_alignment(columns * size, INT64_C(4) << bits);
    mapping->spacing_bits = ef_bits_for(ef_min(spacing, EF_ROW_BLOCK_THREADS >> EF_WARP_BITS));
}

static void launch_staged(ef_call *call, ef_row_operation *operation, ef_row_parameters *parameters,
                          ef_dtype element) {
    const ef_extents extents = parameters->extents;
    const int64_t inputs = operation->inputs, size = ef_element_size(element);
    map_staged_threads(parameters, size, inputs);

    /* A small problem gets short runs, so that every multiprocessor has some. */
    const int64_t groups = parameters->mapping.rows, bytes = extents.columns * size;
    const int64_t fair_turns = extents.rows / groups / ef_cuda_device_of(call)->multiprocessors / 2;
    const int64_t rows =
        groups * ef_max(ef_min(STAGED_BYTES / (inputs * groups * bytes), fair_turns), 1);
    const int64_t room = ef_round_up(rows * bytes + EF_VECTOR_BYTES, EF_BANK_BYTES);
    parameters->work_items = extents.rows;
    parameters->layout.length = (int32_t)extents.columns;
    parameters->layout.lines = (int32_t)rows;
    parameters->layout.size = (int32_t)(room / size);
    ef_find_end(parameters, EF_ROW_X, extents);
    if (inputs == 2) ef_find_end(parameters, EF_ROW_X2, extents);

    ef_cuda_grid grid = ef_pdl_grid_for(ef_divide_up(extents.rows, rows), EF_ROW_BLOCK_THREADS);
    grid.shared_bytes = (int32_t)(inputs * room);
    ef_cuda_launch(call, &operation->staged[element], grid, parameters);
}

/* Between the two launches of a cross-CTA reduction. */
static void launch_merge(ef_call *call, ef_row_operation *operation,
                         ef_row_parameters *parameters) {
    const int32_t threads = parameters->threads;
    const int64_t row_blocks = parameters->work_items / parameters->parts.value;
    ef_set_row_threads(parameters, EF_ROW_MERGING_THREADS);
    ef_cuda_launch(call, &operation->merge, ef_pdl_grid_for(row_blocks, parameters->threads),
                   parameters);
    ef_set_row_threads(parameters, threads);
}

static void open_shortcut(ef_call *call, ef_row_parameters *parameters, char *memory) {
    const int64_t words = 1 + parameters->work_items / parameters->parts.value;
    uint32_t *const counts = (uint32_t *)(void *)memory;
    parameters->shortcut = (ef_row_shortcut){counts, counts + 1, (bool *)(counts + words)};
    ef_cuda_fill(call, counts, 0, words);
}

static void launch_tiles(ef_call *call, ef_row_operation *operation, ef_row_parameters *parameters,
                         ef_dtype element) {
    ef_row_planner planner = {.operation = operation,
                              .parameters = parameters,
                              .element = element,
                              .inputs = ef_present(parameters->operands.at[EF_ROW_X2]) ? 2 : 1,
                              .copyable = 1U << EF_ROW_X2,
                              .size = ef_element_size(element),
                              .width = EF_VECTOR_BYTES / ef_element_size(element)};
    if (!parameters->transforms_x) planner.copyable |= 1U << EF_ROW_X;
    if (!parameters->masks_result && !parameters->add) planner.copyable |= 1U << EF_ROW_RESULT;
    ef_row_plan plan = ef_plan_row_tiles(call, &planner);

    const bool is_along = planner.plain && !parameters->layout.across;
    ef_cuda_kernel *const along =
        parameters->cross_cta == EF_CROSS_CTA_POST ? operation->posting : operation->along;
    ef_cuda_kernel *const kernel = &(is_along        ? along
                                     : planner.plain ? operation->across
                                                     : operation->general)[element];

    const int64_t used = call->used;
    if (plan.global_sum_bytes) parameters->global_sums = ef_take(call, plan.global_sum_bytes);
    if (parameters->cross_cta == EF_CROSS_CTA_POST) {
        /* Whether a tile is plain depends on addresses, on which the workspace must not. */
        char *const spare = ef_take(call, plan.global_sum_bytes + (int64_t)sizeof(uint32_t));
        if (is_along) open_shortcut(call, parameters, spare);
        ef_cuda_launch(call, kernel, plan.grid, parameters);
        if (parameters->merges) launch_merge(call, operation, parameters);
        parameters->cross_cta = EF_CROSS_CTA_GATHER;
        /* This launch then mostly has nothing to do. */
        if (is_along)
            plan.grid.blocks = parameters->blocks = (int32_t)ef_min(
                plan.grid.blocks, 2 * (int64_t)ef_cuda_device_of(call)->multiprocessors);
    }
    ef_cuda_launch(call, kernel, plan.grid, parameters);
    call->used = used;
}

void ef_run_row_operation(ef_call *call, ef_row_operation *operation, ef_row_parameters *parameters,
                          const struct ef_space *space) {
    ef_finish_table(&parameters->operands, space, &parameters->extents);
    const ef_matrix *operands = parameters->operands.at;
    parameters->transforms_x = parameters->transforms_x &&
                               (parameters->scale.f64 != 1 || ef_present(operands[EF_ROW_BIAS]) ||
                                ef_present(operands[EF_ROW_MASK]));
    const ef_dtype element = parameters->needs_f64 ? EF_F64 : choose_element(parameters);
    if (operation->is_general_only) {
        launch_tiles(call, operation, parameters, element);
        return;
    }
    const bool is_short = parameters->extents.columns < MIN_MIXED_ROW;
    if (is_short && launch_in_registers(call, operation, parameters, element)) return;
    if (element != EF_F64 && launch_mixed(call, operation, parameters)) return;
    if (!is_short && launch_in_registers(call, operation, parameters, element)) return;
    if (may_stage(parameters, element, operation->inputs))
        launch_staged(call, operation, parameters, element);
    else
        launch_tiles(call, operation, parameters, element);
}
