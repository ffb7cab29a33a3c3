#include "cpu/kernels/rows/rows.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(2 * sizeof(ef_buffer) <= EF_STACK_SCRATCH, "a worker's scratch holds two buffers");

enum {
    LEAST_RUN = 64,            /* adjacent elements that are worth a visit to their page */
    LONG_BAND = 16 * EF_LANES, /* across long rows; wider, and its segments would be too short */
    ENOUGH_ITEMS = 128,        /* bands times parts, to keep the threads busy */
    PART_SEGMENTS = 4,         /* at least */
    /* Along rows up to this length, exponentials waste more than two transposes cost. */
    WASTEFUL_ROW = 20,
};

static bool is_denser_down(const ef_matrix *matrix, ef_extents extents) {
    return extents.rows > 1 && matrix->row_stride != 0 &&
           llabs(matrix->row_stride) < llabs(matrix->column_stride);
}

void ef_orient_rows(ef_row_job *job, ef_extents extents) {
    const int64_t columns = ef_max(1, extents.columns), rows = extents.rows;
    const bool down = is_denser_down(job->operands[0].matrix, extents);
    job->extents = extents;
    const bool is_short = job->exponentiates && columns <= WASTEFUL_ROW && rows >= LEAST_RUN;
    job->across = ef_plan_gathering(job) || is_short ||
                  (columns < EF_LANES ? rows > columns : down && rows > EF_LANES / 2);
    /* Short rows are banded up to this size. With little arithmetic, small bands keep memory busy.
     */
    const int64_t band_floats = (int64_t)EF_BUFFER_FLOATS / 4 *
                                (job->exponentiates ? 3
                                 : job->across      ? 1
                                                    : 2);
    if (job->across) {
        const int64_t fitting = (down ? EF_BUFFER_FLOATS : band_floats) / columns & -EF_LANES;
        const bool whole = fitting >= ef_min(LEAST_RUN, rows);
        /* Scalar work for each row comes again in every segment, so it calls for longer ones. */
        const int64_t long_band = job->row_cycles > 0 ? 2 * LEAST_RUN : LONG_BAND;
        job->band_rows = ef_min(ef_min(ef_padded(rows), EF_BAND_ROWS), whole ? fitting : long_band);
        job->segment_columns = EF_BUFFER_FLOATS / job->band_rows;
        for (int i = 0; i < EF_ROW_OPERANDS && job->operands[i].matrix; i++)
            *job->operands[i].matrix = ef_transposed(*job->operands[i].matrix);
    } else {
        /* Rows that are interleaved in memory stay together. */
        job->band_rows = down ? rows : ef_max(1, band_floats / ef_padded(columns));
        job->band_rows = ef_min(job->band_rows, EF_BAND_ROWS);
        job->segment_columns = EF_BUFFER_FLOATS / job->band_rows & -EF_LANES;
    }
}

static ef_region per_row_region(const ef_row_tile *tile) {
    const ef_region region = ef_upright_region(tile);
    return (ef_region){region.batch, 0, region.row, 1, region.rows};
}

void ef_read_per_row(const ef_row_tile *tile, ef_matrix matrix, ef_per_row *numbers) {
    const ef_region region = per_row_region(tile);
    if (!tile->across) matrix = ef_transposed(matrix);
    ef_read_block(&matrix, &region, (ef_floats){numbers->of, 0});
}

void ef_write_per_row(const ef_row_tile *tile, ef_matrix matrix, ef_per_row *numbers) {
    const ef_region region = per_row_region(tile);
    if (!tile->across) matrix = ef_transposed(matrix);
    if (ef_present(matrix)) ef_write_block(&matrix, &region, (ef_floats){numbers->of, 0});
}

/* Room for an operation's totals, or for what it has found. */
typedef struct state {
    alignas(EF_CACHE_LINE) char bytes[EF_ROW_STATE_BYTES];
} state;

typedef struct row_plan {
    const ef_row_job *job;
    ef_grid grid; /* bands down, segments across */
    int64_t parts, part_segments;
    char *totals; /* [bands, parts], if threads share the bands */
} row_plan;

static ef_region oriented_region(const row_plan *plan, int64_t index) {
    const ef_region region = ef_region_of(&plan->grid, index);
    return plan->job->across ? ef_transposed_region(region) : region;
}

static ef_row_tile tile_of(const row_plan *plan, int64_t index) {
    const int64_t next = ef_min(index + 1, ef_count_regions(&plan->grid) - 1);
    return (ef_row_tile){oriented_region(plan, index), oriented_region(plan, next),
                         plan->job->across, NULL};
}

static void whole_work(const void *context, ef_worker *worker) {
    const row_plan *plan = context;
    while (ef_next_item(worker)) {
        const ef_row_tile tile = tile_of(plan, worker->item);
        plan->job->operation->whole(plan->job->problem, &tile, worker->scratch);
    }
}

/* The segments [first, end) of a part, by their index in the grid. */
typedef struct range {
    int64_t first, end;
} range;

static range segments_of(const row_plan *plan, int64_t band, int64_t part) {
    const int64_t start = band * plan->grid.across, first = part * plan->part_segments;
    return (range){start + first, start + ef_min(first + plan->part_segments, plan->grid.across)};
}

static void *shared_totals(const row_plan *plan, int64_t part) {
    return plan->totals + (size_t)part * plan->job->operation->totals_bytes;
}

static void total_part(const row_plan *plan, range segments, ef_buffer *buffers, void *totals) {
    const ef_row_job *job = plan->job;
    state more;
    for (int64_t index = segments.first; index < segments.end; index++) {
        const ef_row_tile tile = tile_of(plan, index);
        const bool is_first = index == segments.first;
        job->operation->summarize(job->problem, &tile, buffers, is_first ? NULL : totals,
                                  is_first ? totals : &more);
        if (!is_first) job->operation->combine(job->problem, totals, &more, ef_rows_in(&tile));
    }
}

/* Combines the parts of a band from left to right, totalling them unless that has been done. */
static void conclude_band(const row_plan *plan, int64_t band, bool reports, ef_buffer *buffers,
                          state *found) {
    const ef_row_job *job = plan->job;
    const ef_row_tile tile = tile_of(plan, band * plan->grid.across);
    const int64_t first = band * plan->parts;
    state totals, more;
    if (plan->totals)
        memcpy(&totals, shared_totals(plan, first), job->operation->totals_bytes);
    else
        total_part(plan, segments_of(plan, band, 0), buffers, &totals);
    for (int64_t part = 1; part < plan->parts; part++) {
        if (!plan->totals) total_part(plan, segments_of(plan, band, part), buffers, &more);
        job->operation->combine(job->problem, &totals,
                                plan->totals ? shared_totals(plan, first + part) : &more,
                                ef_rows_in(&tile));
    }
    job->operation->conclude(job->problem, &tile, reports, &totals, found);
}

static void rewrite(const row_plan *plan, range segments, const state *found, ef_buffer *buffers) {
    for (int64_t index = segments.first; plan->job->rewrites && index < segments.end; index++) {
        const ef_row_tile tile = tile_of(plan, index);
        plan->job->operation->rewrite(plan->job->problem, &tile, found, buffers);
    }
}

static void bands_work(const void *context, ef_worker *worker) {
    const row_plan *plan = context;
    state found;
    while (ef_next_item(worker)) {
        const int64_t band = worker->item, segments = plan->grid.across;
        conclude_band(plan, band, true, worker->scratch, &found);
        rewrite(plan, (range){band * segments, (band + 1) * segments}, &found, worker->scratch);
    }
}

static void total_parts_work(const void *context, ef_worker *worker) {
    const row_plan *plan = context;
    while (ef_next_item(worker))
        total_part(plan, segments_of(plan, worker->item / plan->parts, worker->item % plan->parts),
                   worker->scratch, shared_totals(plan, worker->item));
}

/* Items come in rising order, so whoever has a band's first part has not concluded it before. */
static void rewrite_parts_work(const void *context, ef_worker *worker) {
    const row_plan *plan = context;
    state found;
    for (int64_t concluded = -1; ef_next_item(worker);) {
        const int64_t band = worker->item / plan->parts, part = worker->item % plan->parts;
        if (band != concluded) conclude_band(plan, band, part == 0, worker->scratch, &found);
        concluded = band;
        rewrite(plan, segments_of(plan, band, part), &found, worker->scratch);
    }
}

void ef_run_rows(ef_call *call, const ef_row_job *job) {
    const ef_extents extents = job->extents;
    const int64_t cycles =
        ef_times(extents.batch * extents.rows, extents.columns + 4 + job->row_cycles);
    if (job->gathering) {
        ef_run_gathered(call, job, cycles);
        return;
    }
    row_plan plan = {job, ef_make_grid(extents, job->band_rows, job->segment_columns), 1, 0, NULL};
    if (plan.grid.across == 1 || !job->operation->summarize) {
        ef_run_items(call, cycles, ef_count_regions(&plan.grid), whole_work, &plan);
        return;
    }

    const int64_t bands = extents.batch * plan.grid.down, used = call->used;
    plan.part_segments =
        ef_max(PART_SEGMENTS, ef_divide_up(plan.grid.across, ef_max(1, ENOUGH_ITEMS / bands)));
    plan.parts = ef_divide_up(plan.grid.across, plan.part_segments);
    /* A worker that keeps a band may still have it in cache the second time through. */
    const int64_t threads = ef_count_threads(call, cycles);
    const bool shares = threads > 1 && bands < 4 * threads && bands % threads != 0;
    const int64_t bytes = ef_times(bands * plan.parts, (int64_t)job->operation->totals_bytes);
    /* Under a limit the thread count has no say in what is taken; see ef_take_team. */
    if (plan.parts > 1 && bytes <= call->block_bytes && (shares || call->exec.max_workspace)) {
        char *totals = ef_take(call, bytes);
        if (shares) plan.totals = totals;
    }
    if (plan.totals) {
        ef_run_items(call, cycles, bands * plan.parts, total_parts_work, &plan);
        ef_run_items(call, job->rewrites ? cycles : 0, bands * plan.parts, rewrite_parts_work,
                     &plan);
    } else {
        ef_run_items(call, cycles, bands, bands_work, &plan);
    }
    call->used = used;
}
