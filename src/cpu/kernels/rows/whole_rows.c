#include "cpu/kernels/rows/whole_rows.h"

#include <string.h>

enum {
    BAND_BYTES = 20 << 10, /* of all tensors together; with the next band's, a first-level cache */
    BAND_FLOATS = 3 * EF_BUFFER_FLOATS / 4, /* at most, so that two blocks fit the stack */
    GROUP_ROWS = 32,                        /* at least, to repay a row of partial sums */
    MOST_GROUPS = 64,
};

typedef struct ef_band_plan {
    const ef_band_job *job;
    ef_grid grid; /* of entries, matrices and rows */
    int64_t width, bands, group_bands;
    ef_matrix partials[EF_BAND_VECTORS]; /* [groups, columns] for each sum */
} band_plan;

static bool needs_copy(const ef_band_job *job, int i) {
    return ef_present(job->vectors[i]) || job->offsets[i] != 0;
}

/* Deals out the worker's scratch. */
static void work(const void *context, ef_worker *worker) {
    const band_plan *plan = context;
    const ef_band_job *job = plan->job;
    const int64_t width = plan->width, row_bytes = width * (int64_t)sizeof(ef_real);
    ef_real *scratch = worker->scratch;
    ef_band band = {.extents = {plan->grid.rows, plan->grid.columns, job->extents.columns},
                    .plan = plan,
                    .worker = worker};
    for (int i = 0; i < EF_BAND_VECTORS; i++) {
        if (!needs_copy(job, i)) continue;
        band.vectors[i] = scratch;
        ef_read_block(&job->vectors[i], &(ef_region){.rows = 1, .columns = job->extents.columns},
                      (ef_floats){scratch, 0});
        for (int64_t j = 0; job->offsets[i] != 0 && j < width; j++) scratch[j] += job->offsets[i];
        scratch += width;
    }
    const ef_place strides = {0, band.extents.rows * row_bytes, row_bytes};
    for (int i = 0; i < job->blocks; i++, scratch += band.extents.batch * band.extents.rows * width)
        band.blocks[i] = (ef_rows){(char *)scratch, strides, EF_REAL_DTYPE, .is_block = true};
    job->operation(job->problem, &band);
    ef_drain(); /* for operations that store past the caches */
}

static bool next_group(ef_band *band) {
    const band_plan *plan = band->plan;
    if (!ef_next_item(band->worker)) return false;
    const int64_t group = band->worker->item, first = group * plan->group_bands;
    const ef_region region = ef_region_of(&plan->grid, first);
    band->next = (ef_place){region.batch, region.row, region.column};
    band->left = ef_min(plan->group_bands, plan->bands - first);
    for (int i = 0; i < EF_BAND_VECTORS; i++)
        if (ef_present(plan->partials[i]))
            band->sums[i] = memset(ef_element(&plan->partials[i], 0, group, 0), 0,
                                   (size_t)plan->width * sizeof(ef_real));
    return true;
}

bool ef_next_band(ef_band *band) {
    if (band->left == 0 && !next_group(band)) return false;
    const ef_grid *grid = &band->plan->grid;
    const ef_extents all = grid->extents;
    const ef_place at = band->next;
    band->left--;
    band->corner = at;
    band->extents.batch = ef_min(grid->rows, all.rows - at.matrix);
    band->extents.rows = ef_min(grid->columns, all.columns - at.row);
    if (at.row + grid->columns < all.columns)
        band->next = (ef_place){at.entry, at.matrix, at.row + grid->columns};
    else if (at.matrix + grid->rows < all.rows)
        band->next = (ef_place){at.entry, at.matrix + grid->rows, 0};
    else if (at.entry + 1 < all.batch)
        band->next = (ef_place){at.entry + 1, 0, 0};
    return true;
}

void ef_run_whole_rows(ef_call *call, const ef_band_job *job) {
    const ef_extents extents = job->extents;
    const int64_t width = ef_padded(extents.columns), used = call->used;
    const int64_t row_bytes = ef_times(width, sizeof(ef_real));
    const int64_t most_rows =
        ef_confine(ef_min(BAND_BYTES / job->element_bytes, BAND_FLOATS) / width, 1, EF_BAND_ROWS);
    const int64_t rows = ef_divide_up(extents.rows, ef_divide_up(extents.rows, most_rows));
    const int64_t matrices =
        job->one_matrix ? 1 : ef_confine(most_rows / extents.rows, 1, extents.batch);
    const ef_grid grid =
        ef_make_grid((ef_extents){job->entries, extents.batch, extents.rows}, matrices, rows);
    const int64_t bands = ef_count_regions(&grid);
    band_plan plan = {job, grid, width, bands, .group_bands = 1};
    int64_t sums = 0, scratch_rows = job->blocks * matrices * rows;
    for (int i = 0; i < EF_BAND_VECTORS; i++) {
        sums += job->sums[i] != NULL;
        scratch_rows += needs_copy(job, i);
    }
    if (sums > 0) {
        const int64_t most = ef_confine(call->block_bytes / sums / row_bytes, 1, MOST_GROUPS);
        plan.group_bands =
            ef_max(ef_divide_up(GROUP_ROWS, matrices * rows), ef_divide_up(bands, most));
    }
    const int64_t groups = ef_divide_up(bands, plan.group_bands);
    for (int i = 0; i < EF_BAND_VECTORS; i++)
        if (job->sums[i])
            plan.partials[i] =
                (ef_matrix){ef_take(call, ef_times(groups, row_bytes)), 0, width, 1, EF_REAL_DTYPE};
    const ef_team team = ef_take_team(call, ef_times(job->entries, ef_count_elements(extents)) / 2,
                                      ef_times(scratch_rows, row_bytes));
    ef_run_team(call, team, groups, work, &plan);

    for (int i = 0; i < EF_BAND_VECTORS; i++) {
        if (!job->sums[i]) continue;
        ef_map total = {{1, groups, extents.columns}, plan.partials[i], *job->sums[i]};
        total.epilogue.scale *= job->sum_scales[i];
        if (groups > 1)
            ef_cpu_sum(call, &(ef_sum){total, .over_rows = true});
        else
            ef_cpu_map(call, &total);
    }
    call->used = used;
}
