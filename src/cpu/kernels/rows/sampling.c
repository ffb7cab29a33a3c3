/* The contest of backend/sampling.h, for a GEMM's sink and for logits that lie in memory. */
#include "cpu/kernels/rows/sampling.h"

#include <stdatomic.h>

#include "cpu/vector/functions.h"
#include "math/sampling.h"

static void form_scores(const ef_sampling *sampling, const ef_real *logits, int64_t count,
                        float *scores) {
    for (int64_t j = 0; j < count; j += EF_LANES) {
        ef_vector z = ef_load(logits + j);
        if (sampling->inner_scale != 0) z = ef_tanh(z * (ef_real)sampling->inner_scale);
        ef_write(scores + j, EF_F32, EF_LANES, z * (ef_real)sampling->outer_scale);
    }
}

void ef_contest_block(const ef_sampling *sampling, int64_t classes, const ef_region *region,
                      ef_floats logits) {
    const uint64_t stream = ef_sampling_stream(sampling);
    const int64_t first = region->column, count = region->columns, odd = first % 2;
    float scores[EF_BUFFER_FLOATS], uniforms[EF_BUFFER_FLOATS + 2];
    for (int64_t i = 0, row = region->row; i < region->rows; i++, row++) {
        form_scores(sampling, ef_row_of(logits, i), count, scores);
        if (sampling->state.dtype)
            ef_draw_uniforms(sampling, stream, classes, row, first / 2,
                             ef_divide_up(odd + count, 2), uniforms);
        _Atomic uint64_t *shared = (_Atomic uint64_t *)sampling->leaders + row;
        uint64_t leader = atomic_load(shared);
        const uint64_t best = ef_compete(sampling, first, count, scores, uniforms + odd, leader);
        while (leader < best && !atomic_compare_exchange_weak(shared, &leader, best)) continue;
    }
}

typedef struct contest_plan {
    const ef_contest *contest;
    ef_grid grid;
} contest_plan;

static void work(const void *context, ef_worker *worker) {
    const contest_plan *plan = context;
    const ef_contest *contest = plan->contest;
    while (ef_next_item(worker)) {
        const ef_region region = ef_region_of(&plan->grid, worker->item);
        const ef_floats logits = ef_block_in(worker->scratch, region.columns);
        ef_read_block(&contest->logits, &region, logits);
        ef_contest_block(&contest->sampling, contest->extents.columns, &region, logits);
    }
}

void ef_cpu_contest(ef_call *call, const ef_contest *contest) {
    enum { CYCLES_PER_CLASS = 8 };
    const int64_t columns = ef_min(ef_padded(contest->extents.columns), EF_BUFFER_FLOATS);
    const contest_plan plan = {contest,
                               ef_make_grid(contest->extents, EF_BUFFER_FLOATS / columns, columns)};
    ef_run_items(call, ef_times(ef_count_elements(contest->extents), CYCLES_PER_CLASS),
                 ef_count_regions(&plan.grid), work, &plan);
}
