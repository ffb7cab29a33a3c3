/* Plans a sum over axes. If the results alone would leave the GPU idle, a first launch writes
 * partial sums and a second adds them up. No atomics are used, so every bit repeats. */
#include "cuda/common/tiling.h"
#include "cuda/elementwise/column_sums.h"
#include "cuda/primitives.h"
#include "cuda/runtime/context.h"

extern ef_cuda_image ef_image_elementwise_sum;
static ef_cuda_kernel sum_f32 = {.image = &ef_image_elementwise_sum, .name = "ef_sum_f32"};
static ef_cuda_kernel sum_f64 = {.image = &ef_image_elementwise_sum, .name = "ef_sum_f64"};

enum {
    MIN_TERMS = 4,          /* of a thread: it loads this many in the time of one */
    MAX_UNSPLIT_TERMS = 32, /* of a thread: fewer are not worth a second launch */
    SHORT_SUM = 1024,       /* terms of a result: up to here, latency matters more than DRAM */
};

static bool *is_summed(ef_sum *sum, int axis) {
    if (axis == EF_BATCH_AXIS) return &sum->over_batch;
    return axis == EF_ROW_AXIS ? &sum->over_rows : &sum->over_columns;
}

static void exchange_axes(ef_sum *sum, int first, int second) {
    const bool first_is_summed = *is_summed(sum, first);
    *is_summed(sum, first) = *is_summed(sum, second);
    *is_summed(sum, second) = first_is_summed;
    ef_exchange_axes(&sum->map, first, second);
}

/* Puts the source's densest axis along the columns. The kernel's inner loop runs along the columns
 * if they are summed and otherwise along the rows, which are therefore summed if the batch is. */
static void arrange_axes(ef_sum *sum) {
    const ef_extents *extents = &sum->map.extents;
    exchange_axes(sum, ef_densest_axis(sum->map.source, *extents), EF_COLUMN_AXIS);
    if (sum->over_batch == sum->over_rows ? extents->batch > extents->rows : sum->over_batch)
        exchange_axes(sum, EF_BATCH_AXIS, EF_ROW_AXIS);
}

static int longest_summed_axis(ef_sum *sum) {
    if (!sum->over_rows) return EF_COLUMN_AXIS;
    const ef_extents extents = sum->map.extents;
    return sum->over_columns && extents.columns > extents.rows ? EF_COLUMN_AXIS : EF_ROW_AXIS;
}

static int64_t resident_blocks(const ef_call *call) {
    return (int64_t)ef_cuda_device_of(call)->multiprocessors * EF_SUM_BLOCKS_PER_MULTIPROCESSOR;
}

/* Shapes the box over `items`. Threads share a result only if there are too few results. */
static void shape_tile(const ef_call *call, ef_sum *sum, const int64_t items[EF_AXES],
                       ef_tiling *tiling) {
    int64_t results = 1, terms = 1;
    for (int axis = 0; axis < EF_AXES; axis++)
        *(*is_summed(sum, axis) ? &terms : &results) *= items[axis];
    int64_t sharers = ef_min(ef_divide_up(resident_blocks(call) * EF_TILE_THREADS, results),
                             ef_divide_up(terms, MIN_TERMS));

    int64_t width = 1 << EF_WARP_BITS;
    if (!sum->over_columns && terms <= SHORT_SUM)
        width = ef_max(ef_min(width, EF_TILE_THREADS >> ef_bits_for(sharers)), 4);
    *tiling = (ef_tiling){0};
    ef_widen_tile(tiling, EF_COLUMN_AXIS, ef_min(items[EF_COLUMN_AXIS], width));

    for (int axis = EF_COLUMN_AXIS; axis >= 0; axis--) {
        if (!*is_summed(sum, axis)) continue;
        ef_widen_tile(tiling, axis, ef_min(items[axis], sharers));
        sharers = ef_divide_up(sharers, INT64_C(1) << tiling->bits[axis]);
    }
    for (int axis = 0; axis < EF_AXES; axis++)
        if (!*is_summed(sum, axis)) ef_widen_tile(tiling, axis, items[axis]);
    ef_finish_tiling(tiling, items);
}

/* Plans a single launch. Returns how many ways the longest summed axis had better be split. */
static int64_t lay_out(const ef_call *call, ef_sum_parameters *parameters, bool aligned) {
    ef_sum *sum = &parameters->sum;
    ef_tiling *tiling = &parameters->tiling;
    const ef_extents extents = sum->map.extents;
    parameters->chunks = aligned ? extents.columns / EF_CHUNK : 0;
    const int64_t singles = extents.columns - parameters->chunks * EF_CHUNK;
    const int64_t items[] = {extents.batch, extents.rows, ef_max(parameters->chunks, singles)};
    shape_tile(call, sum, items, tiling);

    const int64_t width = INT64_C(1) << tiling->bits[EF_COLUMN_AXIS];
    parameters->chunk_tiles = ef_divide_up(parameters->chunks, width);
    if (!sum->over_columns)
        tiling->tiles[EF_COLUMN_AXIS] = parameters->chunk_tiles + ef_divide_up(singles, width);

    const int64_t most_splits = tiling->tiles[longest_summed_axis(sum)];
    int64_t thread_terms = 1;
    for (int axis = 0; axis < EF_AXES; axis++) {
        if (!*is_summed(sum, axis)) continue;
        thread_terms *= tiling->tiles[axis];
        tiling->tiles[axis] = 1;
    }
    if (thread_terms <= MAX_UNSPLIT_TERMS) return 1;

    /* One wave, so that all blocks end together. */
    const int64_t splits = resident_blocks(call) / ef_count_tiles(tiling);
    return ef_max(ef_min(ef_min(splits, most_splits), thread_terms / MIN_TERMS), 1);
}

static int64_t plan(const ef_call *call, ef_sum_parameters *parameters) {
    const ef_map *map = &parameters->sum.map;
    return lay_out(call, parameters, ef_rows_are_aligned(map->source, map->extents));
}

static void launch(ef_call *call, ef_sum_parameters *parameters) {
    ef_cuda_launch(call, ef_map_is_f64(&parameters->sum.map) ? &sum_f64 : &sum_f32,
                   ef_pdl_grid_for(ef_count_tiles(&parameters->tiling), EF_TILE_THREADS),
                   parameters);
}

/* The extents of the results, with `splits` of them along the longest summed axis. */
static ef_extents partial_extents(ef_sum *sum, int64_t splits) {
    ef_extents extents = sum->map.extents;
    for (int axis = 0; axis < EF_AXES; axis++)
        if (*is_summed(sum, axis)) *ef_extent(&extents, axis) = 1;
    *ef_extent(&extents, longest_summed_axis(sum)) = splits;
    return extents;
}

static void sum_in_two_stages(ef_call *call, ef_sum_parameters *first, ef_matrix partials,
                              int64_t splits) {
    const int axis = longest_summed_axis(&first->sum);
    ef_sum_parameters second = {.sum.map = {
                                    .extents = partial_extents(&first->sum, splits),
                                    .source = partials,
                                    .epilogue = first->sum.map.epilogue,
                                }};
    *is_summed(&second.sum, axis) = true;
    plan(call, &second);

    first->sum.map.epilogue = (ef_epilogue){.scale = 1, .y = partials};
    first->tiling.tiles[axis] = splits;
    launch(call, first);
    launch(call, &second);
}

void ef_cuda_sum(ef_call *call, const ef_sum *sum) {
    if (ef_try_column_sums(call, sum, 1)) return;
    ef_sum_parameters parameters = {.sum = *sum};
    ef_sum *arranged = &parameters.sum;
    arrange_axes(arranged);

    /* The workspace suits either alignment, so that a query's answer holds for both. */
    const ef_dtype dtype = ef_map_is_f64(&arranged->map) ? EF_F64 : EF_F32;
    const ef_extents results = partial_extents(arranged, 1);
    const int64_t affordable = call->block_bytes / ef_element_size(dtype) /
                               (results.batch * results.rows * results.columns);
    const int64_t wanted =
        ef_max(lay_out(call, &parameters, true), lay_out(call, &parameters, false));
    const int64_t room = ef_min(wanted, affordable);
    const int64_t splits = ef_min(plan(call, &parameters), room);

    const int64_t used = call->used;
    ef_matrix partials = {0};
    if (room > 1) partials = ef_take_matrix(call, partial_extents(arranged, room), dtype);
    if (splits > 1)
        sum_in_two_stages(call, &parameters, partials, splits);
    else
        launch(call, &parameters);
    call->used = used;
}
