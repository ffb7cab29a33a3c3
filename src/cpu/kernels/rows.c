#include "cpu/kernels/rows.h"

_Static_assert(2 * sizeof(ef_buffer) <= EF_STACK_SCRATCH, "a worker's scratch holds two buffers");

/* Short rows are grouped up to this size: enough for their reductions to overlap. */
enum { GROUP_FLOATS = 1024 };

typedef struct row_plan {
    ef_row_job job;
    ef_grid grid;
    ef_summary *summaries; /* [batch, rows, segments] */
    int64_t segments;
} row_plan;

static ef_grid grid_of_segments(ef_extents extents) {
    return ef_make_grid(extents, 1, EF_BUFFER_FLOATS);
}

static void short_rows_work(const void *context, ef_worker *worker) {
    const row_plan *plan = context;
    while (ef_next_item(worker)) {
        const ef_region rows = ef_region_of(&plan->grid, worker->item);
        plan->job.kernels->whole_rows(plan->job.problem, &rows, worker->scratch);
    }
}

static void long_rows_work(const void *context, ef_worker *worker) {
    const row_plan *plan = context;
    const ef_row_operator *kernels = plan->job.kernels;
    const int64_t segments = plan->grid.across;
    while (ef_next_item(worker)) {
        ef_summary row = {0};
        for (int64_t i = 0; i < segments; i++) {
            const ef_region segment = ef_region_of(&plan->grid, worker->item * segments + i);
            const ef_summary part =
                kernels->summarize(plan->job.problem, &segment, worker->scratch);
            row = i == 0 ? part : kernels->combine(row, part);
        }
        for (int64_t i = 0; i < (plan->job.writes_rows ? segments : 1); i++) {
            const ef_region segment = ef_region_of(&plan->grid, worker->item * segments + i);
            kernels->rewrite(plan->job.problem, &segment, row, worker->scratch);
        }
    }
}

static void summarize_work(const void *context, ef_worker *worker) {
    const row_plan *plan = context;
    while (ef_next_item(worker)) {
        const ef_region segment = ef_region_of(&plan->grid, worker->item);
        plan->summaries[worker->item] =
            plan->job.kernels->summarize(plan->job.problem, &segment, worker->scratch);
    }
}

/* Leaves each row's summary in its first entry. */
static void combine_work(const void *context, ef_worker *worker) {
    const row_plan *plan = context;
    while (ef_next_item(worker)) {
        ef_summary *parts = plan->summaries + worker->item * plan->segments;
        for (int64_t i = 1; i < plan->segments; i++)
            parts[0] = plan->job.kernels->combine(parts[0], parts[i]);
    }
}

static void rewrite_work(const void *context, ef_worker *worker) {
    const row_plan *plan = context;
    while (ef_next_item(worker)) {
        const ef_region segment = ef_region_of(&plan->grid, worker->item);
        const ef_summary row = plan->summaries[worker->item / plan->grid.across * plan->segments];
        plan->job.kernels->rewrite(plan->job.problem, &segment, row, worker->scratch);
    }
}

void ef_finish_segments(ef_call *call, const ef_row_job *job, ef_summary *summaries,
                        int64_t segments) {
    enum { CYCLES_PER_SUMMARY = 32 };
    ef_extents written = job->extents;
    if (!job->writes_rows) written.columns = 1;
    const row_plan plan = {*job, grid_of_segments(written), summaries, segments};
    const int64_t rows = written.batch * written.rows;
    ef_run_items(call, rows * segments * CYCLES_PER_SUMMARY, rows, combine_work, &plan);
    ef_run_items(call, ef_count_elements(written), ef_count_regions(&plan.grid), rewrite_work,
                 &plan);
}

void ef_run_rows(ef_call *call, const ef_row_job *job) {
    const int64_t width = ef_padded(ef_max(1, job->extents.columns));
    const int64_t rows = job->extents.batch * job->extents.rows, cycles = ef_times(rows, width);
    row_plan plan = {.job = *job};
    if (width <= EF_BUFFER_FLOATS) {
        plan.grid = ef_make_grid(job->extents, ef_max(1, GROUP_FLOATS / width), width);
        ef_run_items(call, cycles, ef_count_regions(&plan.grid), short_rows_work, &plan);
        return;
    }

    plan.grid = grid_of_segments(job->extents);
    const int64_t segments = ef_count_regions(&plan.grid), used = call->used;
    const int64_t bytes = segments * (int64_t)sizeof(ef_summary);
    const int64_t threads = ef_count_threads(call, cycles);
    const bool shares_rows = threads > 1 && rows < 4 * threads && rows % threads != 0;
    /* Under a limit the thread count has no say in what is taken; see ef_take_team. */
    if (bytes <= call->block_bytes && (shares_rows || call->exec.max_workspace))
        plan.summaries = ef_take(call, bytes);
    if (bytes <= call->block_bytes && shares_rows) {
        ef_run_items(call, cycles, segments, summarize_work, &plan);
        ef_finish_segments(call, job, plan.summaries, plan.grid.across);
    } else {
        ef_run_items(call, cycles, rows, long_rows_work, &plan);
    }
    call->used = used;
}
