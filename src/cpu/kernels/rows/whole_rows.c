#include "cpu/kernels/rows/whole_rows.h"

#include <string.h>

enum {
    BAND_FLOATS = 3 * EF_BUFFER_FLOATS / 8, /* a pass over more would leave some streams idle */
    GROUP_ROWS = 32,                        /* at least, to repay a row of partial sums */
    MOST_GROUPS = 64,
};

typedef struct band_plan {
    const ef_band_job *job;
    ef_grid grid;
    int64_t width, group_bands;
    ef_matrix partials[EF_BAND_VECTORS]; /* [groups, columns] for each sum */
} band_plan;

static bool needs_copy(const ef_band_job *job, int i) {
    return ef_present(job->vectors[i]) || job->offsets[i] != 0;
}

/* Deals out the worker's scratch. */
static ef_band prepare_band(const band_plan *plan, ef_real *scratch) {
    const ef_band_job *job = plan->job;
    const int64_t width = plan->width;
    ef_band band = {.zeros.data = memset(scratch, 0, (size_t)width * sizeof(ef_real))};
    scratch += width;
    for (int i = 0; i < EF_BAND_VECTORS; i++) {
        band.vectors[i] = needs_copy(job, i) ? scratch : band.zeros.data;
        if (!needs_copy(job, i)) continue;
        ef_read_block(&job->vectors[i], &(ef_region){.rows = 1, .columns = job->extents.columns},
                      (ef_floats){scratch, 0});
        for (int64_t j = 0; job->offsets[i] != 0 && j < width; j++) scratch[j] += job->offsets[i];
        scratch += width;
    }
    for (int i = 0; i < job->blocks; i++, scratch += plan->grid.rows * width)
        band.blocks[i] = (ef_floats){scratch, width};
    return band;
}

static void groups_work(const void *context, ef_worker *worker) {
    const band_plan *plan = context;
    const int64_t bands = ef_count_regions(&plan->grid);
    ef_band band = prepare_band(plan, worker->scratch);
    while (ef_next_item(worker)) {
        for (int i = 0; i < EF_BAND_VECTORS; i++) {
            if (!ef_present(plan->partials[i])) continue;
            band.sums[i] = ef_element(&plan->partials[i], 0, worker->item, 0);
            memset(band.sums[i], 0, (size_t)plan->width * sizeof(ef_real));
        }
        const int64_t first = worker->item * plan->group_bands;
        for (int64_t index = first; index < ef_min(first + plan->group_bands, bands); index++) {
            band.tile.region = ef_region_of(&plan->grid, index);
            band.tile.next = ef_region_of(&plan->grid, ef_min(index + 1, bands - 1));
            plan->job->operation(plan->job->problem, &band);
        }
    }
    ef_drain(); /* for operations that store past the caches */
}

void ef_run_whole_rows(ef_call *call, const ef_band_job *job) {
    const ef_extents extents = job->extents;
    const int64_t width = ef_padded(extents.columns), used = call->used;
    const int64_t row_bytes = ef_times(width, sizeof(ef_real));
    const int64_t most_rows = ef_confine(BAND_FLOATS / width, 1, EF_BAND_ROWS);
    const int64_t rows = ef_divide_up(extents.rows, ef_divide_up(extents.rows, most_rows));
    band_plan plan = {job, ef_make_grid(extents, rows, width), width, .group_bands = 1};
    const int64_t bands = ef_count_regions(&plan.grid);
    int64_t sums = 0, scratch_rows = 1 + job->blocks * rows;
    for (int i = 0; i < EF_BAND_VECTORS; i++) {
        sums += job->sums[i] != NULL;
        scratch_rows += needs_copy(job, i);
    }
    if (sums > 0) {
        const int64_t most = ef_confine(call->block_bytes / sums / row_bytes, 1, MOST_GROUPS);
        plan.group_bands = ef_max(ef_divide_up(GROUP_ROWS, rows), ef_divide_up(bands, most));
    }
    const int64_t groups = ef_divide_up(bands, plan.group_bands);
    for (int i = 0; i < EF_BAND_VECTORS; i++)
        if (job->sums[i])
            plan.partials[i] =
                (ef_matrix){ef_take(call, ef_times(groups, row_bytes)), 0, width, 1, EF_REAL_DTYPE};
    const ef_team team =
        ef_take_team(call, ef_count_elements(extents) / 2, ef_times(scratch_rows, row_bytes));
    ef_run_team(call, team, groups, groups_work, &plan);

    for (int i = 0; i < EF_BAND_VECTORS; i++) {
        if (!job->sums[i]) continue;
        const ef_map total = {{1, groups, extents.columns}, plan.partials[i], *job->sums[i]};
        if (groups > 1)
            ef_cpu_sum(call, &(ef_sum){total, .over_rows = true});
        else
            ef_cpu_map(call, &total);
    }
    call->used = used;
}
