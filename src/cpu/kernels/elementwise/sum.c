/* Sums over any axes. Short runs are added in f32 vectors, and their results in f64.
 *
 * The source is turned so that its columns are adjacent in memory, and read as lines: rows of one
 * batch or of all. When there are too few outputs to share out, the terms of each are cut into
 * parts, by the shape alone. */
#include <stdlib.h>

#include "cpu/kernels/epilogue.h"

enum {
    WIDTH = 1024,      /* columns that are read together */
    RUN = 16,          /* terms that are added in f32 */
    SHORT_SUM = 32,    /* terms that do not repay a visit to their output */
    ENOUGH_ITEMS = 32, /* to keep the threads busy */
    PART_ELEMENTS = 1 << 16,
};

typedef struct sum_plan {
    ef_sum sum;
    ef_grid outputs; /* regions of the result, one row each */
    ef_grid terms;   /* regions of the source that add to one of those */
    int64_t parts;
    double *partials; /* [output regions, parts, outputs.columns], if there are several parts */
} sum_plan;

/* Adds each column of the region to its own total, or all to the first. */
static void add_region(const ef_sum *sum, ef_region region, double *totals, ef_buffer *buffer) {
    alignas(EF_CACHE_LINE) ef_real run[WIDTH];
    const ef_matrix *source = &sum->map.source;
    const int64_t columns = region.columns, end = region.row + region.rows;
    const int64_t height = ef_min(RUN / 2, EF_BUFFER_FLOATS / ef_padded(columns));
    memset(run, 0, (size_t)ef_padded(columns) * sizeof *run);
    for (; region.row < end; region.row += height) {
        region.rows = ef_min(height, end - region.row);
        const ef_floats block = ef_view_block(source, &region, ef_block_in(buffer, columns));
        for (int64_t j = 0; j < columns; j += EF_LANES) {
            ef_vector total = ef_load(run + j);
            for (int64_t i = 0; i < region.rows; i++)
                total += ef_load_up_to(ef_row_of(block, i) + j, columns - j);
            ef_store(run + j, total);
        }
    }
    if (!sum->over_columns) {
        for (int64_t j = 0; j < columns; j++) totals[j] += run[j];
        return;
    }
    for (int64_t j = 0; j < columns;) {
        ef_vector total = ef_zero();
        for (int i = 0; i < RUN && j < columns; i++, j += EF_LANES) total += ef_load(run + j);
        totals[0] += ef_lane_sum(total);
    }
}

static void add_part(const sum_plan *plan, const ef_region *output, int64_t part, double *totals,
                     ef_buffer *buffer) {
    const int64_t count = ef_count_regions(&plan->terms), share = ef_divide_up(count, plan->parts);
    memset(totals, 0, (size_t)output->columns * sizeof *totals);
    for (int64_t index = part * share; index < ef_min(count, (part + 1) * share); index++) {
        ef_region region = ef_region_of(&plan->terms, index);
        region.batch += output->batch;
        region.row += output->row;
        region.column += output->column;
        if (!plan->sum.over_columns) region.columns = output->columns;
        add_region(&plan->sum, region, totals, buffer);
    }
}

static void parts_work(const void *context, ef_worker *worker) {
    const sum_plan *plan = context;
    double totals[WIDTH]; /* neighbouring partials may share a cache line */
    while (ef_next_item(worker)) {
        const ef_region output = ef_region_of(&plan->outputs, worker->item / plan->parts);
        add_part(plan, &output, worker->item % plan->parts, totals, worker->scratch);
        for (int64_t j = 0; j < output.columns; j++)
            plan->partials[worker->item * plan->outputs.columns + j] = totals[j];
    }
}

static void outputs_work(const void *context, ef_worker *worker) {
    const sum_plan *plan = context;
    double totals[WIDTH];
    while (ef_next_item(worker)) {
        const ef_region output = ef_region_of(&plan->outputs, worker->item);
        if (plan->parts == 1) {
            add_part(plan, &output, 0, totals, worker->scratch);
        } else {
            const int64_t stride = plan->outputs.columns;
            const double *partials = plan->partials + worker->item * plan->parts * stride;
            for (int64_t j = 0; j < output.columns; j++) totals[j] = partials[j];
            for (int64_t part = 1; part < plan->parts; part++)
                for (int64_t j = 0; j < output.columns; j++)
                    totals[j] += partials[part * stride + j];
        }
        const ef_floats values = ef_block_in(worker->scratch, output.columns);
        ef_store(values.data + values.stride - EF_LANES, ef_zero());
        for (int64_t j = 0; j < output.columns; j++) values.data[j] = (ef_real)totals[j];
        ef_finish_block(&plan->sum.map.epilogue, &output, values);
    }
}

static void transpose(ef_matrix *matrix) { *matrix = ef_transposed(*matrix); }

static void turn_each(ef_map *map, void (*turn)(ef_matrix *)) {
    turn(&map->source);
    turn(&map->epilogue.y);
    for (int i = 0; i < map->epilogue.op_count; i++) turn(&map->epilogue.ops[i].operand);
}

/* Puts the denser axis in the columns, and a summed one in the rows if there is one left. But a sum
 * over a short axis alone fills its lanes with outputs. */
static void orient(ef_sum *sum) {
    ef_map *map = &sum->map;
    const ef_extents extents = map->extents;
    bool transposes = extents.columns == 1 ||
                      (map->source.row_stride == 1 && llabs(map->source.column_stride) > 1);
    if (!sum->over_batch && sum->over_rows != sum->over_columns &&
        (sum->over_rows ? extents.rows : extents.columns) <= SHORT_SUM &&
        (sum->over_rows ? extents.columns : extents.rows) >= EF_LANES)
        transposes = sum->over_columns;
    if (extents.rows > 1 && transposes) {
        map->extents = ef_transposed_extents(map->extents);
        turn_each(map, transpose);
        const bool over_rows = sum->over_rows;
        sum->over_rows = sum->over_columns;
        sum->over_columns = over_rows;
    }
    if (sum->over_batch && !sum->over_rows) {
        map->extents = (ef_extents){map->extents.rows, map->extents.batch, map->extents.columns};
        turn_each(map, ef_exchange_batch_and_rows);
        sum->over_batch = false;
        sum->over_rows = true;
    }
}

void ef_cpu_sum(ef_call *call, const ef_sum *problem) {
    ef_name_kernel(call, "sum_" EF_ISA_NAME);
    sum_plan plan = {.sum = *problem, .parts = 1};
    orient(&plan.sum);
    const ef_sum *sum = &plan.sum;
    const ef_extents all = sum->map.extents;
    const ef_extents kept = {sum->over_batch ? 1 : all.batch, sum->over_rows ? 1 : all.rows,
                             sum->over_columns ? 1 : all.columns};
    const ef_extents summed = {sum->over_batch ? all.batch : 1, sum->over_rows ? all.rows : 1,
                               sum->over_columns ? all.columns : 1};
    plan.outputs = ef_make_grid(kept, 1, ef_min(kept.columns, WIDTH));
    plan.terms = ef_make_grid(summed, RUN, WIDTH);

    const int64_t used = call->used, elements = ef_count_elements(all);
    const int64_t outputs = ef_count_regions(&plan.outputs);
    if (outputs < ENOUGH_ITEMS && elements > PART_ELEMENTS) {
        const int64_t part_bytes = outputs * plan.outputs.columns * (int64_t)sizeof(double);
        plan.parts = ef_max(1, ef_min(ef_min(ENOUGH_ITEMS, elements / PART_ELEMENTS) / outputs,
                                      call->block_bytes / part_bytes));
        if (plan.parts > 1) {
            plan.partials = ef_take(call, plan.parts * part_bytes);
            ef_run_items(call, elements / 4, outputs * plan.parts, parts_work, &plan);
        }
    }
    ef_run_items(call, plan.parts == 1 ? elements / 4 : 0, outputs, outputs_work, &plan);
    call->used = used;
}
