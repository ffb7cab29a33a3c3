/* Softmax, log-softmax and log-sum-exp. */
#include "cpu/kernels/rows/softmax.h"

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/rows/scoring.h"
#include "math/lse.h"

static void report_lse(const ef_normalization *options, const ef_row_tile *tile,
                       const ef_findings *found) {
    ef_per_row lses, remainders;
    const int64_t rows = ef_rows_in(tile);
    for (int64_t i = 0; i < rows; i += EF_LANES) {
        const ef_vector maximum = ef_load_up_to(found->maxima.of + i, rows - i);
        const ef_vector sum = ef_load_up_to(found->sums.of + i, rows - i);
        const ef_vector logarithm = ef_log(ef_greater(ef_splat(1), sum)), lse = maximum + logarithm;
        ef_store(lses.of + i, lse);
        ef_store(remainders.of + i,
                 ef_choose(ef_less(ef_abs(lse), ef_splat(INFINITY)),
                           EF_LSE_REMAINDER(maximum, logarithm, lse), ef_zero()));
    }
    ef_write_per_row(tile, options->lse, &lses);
    ef_write_per_row(tile, options->lse_remainder, &remainders);
}

/* Turns the maxima into shifts, and the sums into what is subtracted after that, or multiplied by.
 * That is NaN for a row that has no softmax, and 0 if such a row is to be written as masked. */
static void conclude(const void *context, const ef_row_tile *tile, bool reports,
                     ef_findings *found) {
    const ef_normalization *options = &((const ef_softmax_problem *)context)->normalization;
    if (reports && ef_present(options->lse)) report_lse(options, tile, found);
    const int64_t rows = ef_rows_in(tile);
    const ef_vector if_empty = ef_splat(options->zero_masked_rows ? 0 : NAN);
    for (int64_t i = 0; i < rows; i += EF_LANES) {
        const ef_vector maximum = ef_load_up_to(found->maxima.of + i, rows - i);
        const ef_vector sum = ef_load_up_to(found->sums.of + i, rows - i);
        ef_vector constant = options->log ? ef_log(sum) : 1 / sum;
        constant = ef_choose(ef_less(sum, ef_splat(0.5F)), if_empty, constant);
        constant = ef_choose(ef_less(ef_splat(EF_REAL_MAX), maximum), ef_splat(NAN), constant);
        ef_store(found->maxima.of + i, ef_shift_of(maximum));
        ef_store(found->sums.of + i, constant);
    }
}

/* How y comes from x, which holds logits or, for the first two, their exponentials. RESCALED ones
 * were taken from a lower maximum, and those below the "shift" would have underflowed. */
typedef enum form { SCALED, RESCALED, EXPONENTIATED, LOGARITHMIC } form;

typedef struct writing {
    form how;
    ef_floats x;
    const ef_findings *found;
    ef_stream fetched[2]; /* the next x and y, behind exponentials or narrowing */
} writing;

EF_INLINE ef_vector y_at(const void *operands, ef_spot at) {
    const writing *in = operands;
    const ef_vector x = ef_vector_at(in->x, at), shift = ef_row_numbers(&in->found->maxima, at);
    const ef_vector constant = ef_row_numbers(&in->found->sums, at);
    if (in->how == SCALED) return x * constant;
    if (in->how == LOGARITHMIC) return (x - shift) - constant;
    if (in->how == EXPONENTIATED || at.dtype != EF_REAL_DTYPE) ef_fetch(in->fetched[1], at);
    if (in->how == RESCALED) return ef_choose(ef_less(x, shift), ef_zero(), x) * constant;
    ef_fetch(in->fetched[0], at);
    return ef_exp_nonpositive(x - shift) * constant;
}

/* `spare` is padded, and may be x. */
EF_INLINE void write_y(form how, const ef_softmax_problem *problem, const ef_row_tile *tile,
                       const ef_findings *found, ef_floats x, ef_floats spare) {
    const bool direct = problem->y.column_stride == 1;
    const writing in = {
        how,
        x,
        found,
        {ef_stream_of(&problem->x, &tile->next), ef_stream_of(&problem->y, &tile->next)}};
    ef_store_tile(tile, y_at, &in,
                  direct ? ef_matrix_target(&problem->y, &tile->region) : ef_block_target(spare));
    if (!direct) ef_write_block(&problem->y, &tile->region, spare);
}

static void write_band(const ef_softmax_problem *problem, const ef_row_tile *band,
                       const ef_findings *restrict found, ef_floats logits, ef_floats spare) {
    if (problem->normalization.log)
        write_y(LOGARITHMIC, problem, band, found, logits, spare);
    else
        write_y(SCALED, problem, band, found, spare, spare);
}

/* Exponentials wait in y if they can, which spares the cache a buffer. */
static bool is_kept_in_y(const ef_softmax_problem *problem, const ef_region *region) {
    return ef_is_block(&problem->y) && region->columns % EF_LANES == 0;
}

static void normalize(const ef_softmax_problem *problem, const ef_row_tile *band, ef_floats logits,
                      ef_floats spare) {
    const bool writes = ef_present(problem->y), log = problem->normalization.log;
    const bool in_y = !log && !band->across && is_kept_in_y(problem, &band->region);
    if (in_y) spare = ef_block_or(&problem->y, &band->region, spare);
    const ef_exponentials work = {
        .logits = logits,
        .terms = writes && !log ? spare : (ef_floats){0},
        .fetched = {ef_stream_for(band, 0, &problem->x, &band->next),
                    ef_stream_for(band, 1, &problem->y, in_y ? &band->next : &band->region)}};
    ef_findings found;
    ef_sum_exponentials(&work, band, &found);
    conclude(problem, band, true, &found);
    if (writes) write_band(problem, band, &found, logits, spare);
}

static ef_floats view_logits(const ef_softmax_problem *problem, const ef_row_tile *tile,
                             ef_buffer *buffer) {
    const ef_floats spare = ef_block_in(buffer, tile->region.columns);
    if (!ef_present(problem->x)) return spare; /* there are no columns */
    return ef_view_logits(&problem->x, &problem->scoring, &tile->region, spare);
}

/* Logits that the rows share are in one row of the buffer, so results need the other. */
static ef_floats spare_beside(ef_floats logits, const ef_row_tile *tile, ef_buffer *buffers) {
    return ef_block_in(buffers + (logits.stride == 0), tile->region.columns);
}

static void whole(const void *problem, const ef_row_tile *band, ef_buffer *buffers) {
    const ef_floats logits = view_logits(problem, band, buffers);
    normalize(problem, band, logits, spare_beside(logits, band, buffers));
}

static void summarize(const void *context, const ef_row_tile *segment, ef_buffer *buffers,
                      const void *earlier, void *totals) {
    (void)earlier;
    ef_findings found;
    const ef_softmax_problem *problem = context;
    const ef_exponentials work = {
        .logits = view_logits(problem, segment, buffers),
        .fetched = {ef_stream_of(&problem->x, &segment->next), ef_idle_stream(&found)}};
    ef_sum_exponentials(&work, segment, &found);
    ef_start_totals(totals, &found, ef_rows_in(segment));
}

static void combine(const void *problem, void *totals, const void *more, int64_t rows) {
    (void)problem;
    ef_combine_exponentials(totals, more, rows);
}

static void conclude_totals(const void *problem, const ef_row_tile *tile, bool reports,
                            const void *totals, void *found) {
    ef_end_totals(totals, found, ef_rows_in(tile));
    conclude(problem, tile, reports, found);
}

static void rewrite(const void *context, const ef_row_tile *segment, const void *restrict found,
                    ef_buffer *buffers) {
    const ef_softmax_problem *problem = context;
    const ef_floats logits = view_logits(problem, segment, buffers);
    const ef_floats spare = spare_beside(logits, segment, buffers);
    if (problem->normalization.log)
        write_y(LOGARITHMIC, problem, segment, found, logits, spare);
    else
        write_y(EXPONENTIATED, problem, segment, found, logits, spare);
}

/* Long rows whose exponentials can wait in the second-level cache, and so are taken only once.
 * That is 1.2 to 1.8 times as fast as the engine's two passes. */
enum { KEPT_SEGMENTS = 128, KEPT_LEAST_ROWS = 4 };

static ef_row_tile segment_of(const ef_grid *grid, int64_t index) {
    const int64_t next = ef_min(index + 1, ef_count_regions(grid) - 1);
    return (ef_row_tile){ef_region_of(grid, index), ef_region_of(grid, next), false, NULL};
}

static ef_floats kept_terms(const ef_softmax_problem *problem, const ef_region *segment,
                            ef_floats scratch) {
    if (is_kept_in_y(problem, segment)) return ef_block_or(&problem->y, segment, scratch);
    return ef_block_at(scratch, 0, ef_is_block(&problem->y) ? 0 : segment->column);
}

/* Leaves the row's exponentials where they wait, and a summary of each segment. */
static void exponentiate_kept_row(const ef_softmax_problem *problem, const ef_grid *grid,
                                  int64_t row, ef_floats scratch, ef_summary *segments) {
    const ef_region first = ef_region_of(grid, row * grid->across);
    int64_t i = 0;
    if (problem->x.column_stride == 1 && !ef_changes_logits(&problem->scoring))
        i = ef_sum_segments(ef_lines_of_matrix(&problem->x, &first), problem->x.dtype,
                            problem->extents.columns / EF_SEGMENT,
                            kept_terms(problem, &first, scratch).data, segments);
    for (ef_findings found; i < grid->across; i++) {
        const ef_row_tile segment = segment_of(grid, row * grid->across + i);
        const ef_floats terms = kept_terms(problem, &segment.region, scratch);
        const ef_exponentials work = {
            .logits = ef_view_logits(&problem->x, &problem->scoring, &segment.region, terms),
            .terms = terms,
            .fetched = {ef_stream_of(&problem->x, &segment.next), ef_idle_stream(&found)}};
        ef_sum_exponentials(&work, &segment, &found);
        segments[i] = (ef_summary){.maximum = found.maxima.of[0], .sum = found.sums.of[0]};
    }
}

static void normalize_kept_row(const ef_softmax_problem *problem, const ef_grid *grid, int64_t row,
                               ef_floats scratch) {
    const int64_t count = grid->across;
    ef_summary segments[KEPT_SEGMENTS];
    exponentiate_kept_row(problem, grid, row, scratch, segments);
    ef_real factors[KEPT_SEGMENTS];
    const ef_summary all = ef_merge_summaries(segments, count, factors);
    ef_findings found;
    found.maxima.of[0] = all.maximum;
    found.sums.of[0] = all.sum;
    const ef_row_tile first = segment_of(grid, row * count);
    conclude(problem, &first, true, &found);

    /* Backwards, so as to start with what is surely still in cache. */
    for (int64_t i = count - 1; i >= 0; i--) {
        ef_row_tile segment = first;
        segment.region.column = i * EF_SEGMENT;
        segment.region.columns = ef_min(EF_SEGMENT, grid->extents.columns - i * EF_SEGMENT);
        segment.next.column = ef_max(0, i - 1) * EF_SEGMENT;
        const ef_floats terms = kept_terms(problem, &segment.region, scratch);
        ef_findings own;
        own.maxima.of[0] = EF_REAL_MIN / factors[i];
        own.sums.of[0] = factors[i] * found.sums.of[0];
        write_y(RESCALED, problem, &segment, &own, terms, terms);
    }
}

static void kept_rows_work(const void *context, ef_worker *worker) {
    const ef_softmax_problem *problem = context;
    const ef_grid grid = ef_make_grid(problem->extents, 1, EF_SEGMENT);
    while (ef_next_item(worker))
        normalize_kept_row(problem, &grid, worker->item, (ef_floats){worker->scratch, 0});
}

/* Returns false, having done nothing, unless the job is of that kind. */
static bool run_kept_rows(ef_call *call, const ef_row_job *job, const ef_softmax_problem *problem) {
    const int64_t rows = job->extents.batch * job->extents.rows, columns = job->extents.columns;
    if (job->across || job->band_rows > 1 || !job->rewrites || problem->lse_is_given ||
        problem->normalization.log || rows < KEPT_LEAST_ROWS || columns <= EF_BUFFER_FLOATS ||
        columns > (int64_t)KEPT_SEGMENTS * EF_SEGMENT)
        return false;
    const int64_t floats = ef_is_block(&problem->y) ? EF_SEGMENT : ef_padded(columns);
    const int64_t bytes = floats * (int64_t)sizeof(ef_real), used = call->used;
    if (bytes > ef_max(EF_STACK_SCRATCH, call->block_bytes / 8)) return false;
    ef_name_kernel(call, "softmax_kept_" EF_ISA_NAME);
    ef_run_team(call, ef_take_team(call, ef_times(rows, columns), bytes), rows, kept_rows_work,
                problem);
    call->used = used;
    return true;
}

static void apply_given_lse(const void *context, const ef_row_tile *tile, ef_buffer *buffers) {
    const ef_softmax_problem *problem = context;
    const ef_normalization *given = &problem->normalization;
    const ef_floats logits = ef_block_in(buffers, tile->region.columns);
    ef_epilogue epilogue = ef_subtracting_lse(given->lse, given->lse_remainder, given->log);
    epilogue.y = problem->y;
    ef_read_logits(&problem->x, &problem->scoring, &tile->region, logits);
    ef_finish_block(&epilogue, &tile->region, logits);
}

void ef_cpu_softmax(ef_call *call, const ef_softmax_problem *problem) {
    static const ef_row_operation reducing = {whole,   sizeof(ef_totals), summarize,
                                              combine, conclude_totals,   rewrite};
    static const ef_row_operation applying = {.whole = apply_given_lse};
    _Static_assert(sizeof *problem <= EF_ROW_PROBLEM_BYTES, "the engine may copy it");
    ef_softmax_problem oriented = *problem;
    ef_normalization *statistics = &oriented.normalization;
    statistics->lse.column_stride = statistics->lse_remainder.column_stride = 0;
    if (problem->extents.columns == 0) oriented.x = oriented.y = (ef_matrix){0};
    const int statistic = EF_PER_ROW | (problem->lse_is_given ? EF_READ : EF_WRITTEN);
    ef_row_job job = {.operation = problem->lse_is_given ? &applying : &reducing,
                      .problem = &oriented,
                      .problem_bytes = sizeof oriented,
                      .operands = {{&oriented.x, EF_READ},
                                   {&oriented.y, EF_WRITTEN},
                                   {&oriented.scoring.bias, EF_READ},
                                   {&oriented.scoring.mask, EF_READ},
                                   {&statistics->lse, statistic},
                                   {&statistics->lse_remainder, statistic}},
                      .rewrites = ef_present(oriented.y),
                      .exponentiates = !problem->lse_is_given};
    ef_orient_rows(&job, problem->extents);
    if (run_kept_rows(call, &job, &oriented)) return;
    ef_name_kernel(call, job.across ? "softmax_across_" EF_ISA_NAME : "softmax_along_" EF_ISA_NAME);
    ef_run_rows(call, &job);
}

void ef_normalize_block(const ef_softmax_problem *problem, const ef_region *region,
                        ef_floats logits, ef_floats spare) {
    normalize(problem, &(ef_row_tile){*region, *region, false, NULL}, logits, spare);
}

void ef_summarize_block(const ef_region *region, ef_floats logits, ef_summary *summaries,
                        int64_t stride) {
    ef_findings found;
    for (int64_t first = 0; first < region->rows; first += EF_BAND_ROWS) {
        const ef_row_tile band = {.region = {.rows = ef_min(EF_BAND_ROWS, region->rows - first),
                                             .columns = region->columns}};
        const ef_exponentials work = {.logits = ef_block_at(logits, first, 0),
                                      .fetched = {ef_idle_stream(&found), ef_idle_stream(&found)}};
        ef_sum_exponentials(&work, &band, &found);
        for (int64_t i = 0; i < band.region.rows; i++)
            summaries[(first + i) * stride] =
                (ef_summary){.maximum = found.maxima.of[i], .sum = found.sums.of[i]};
    }
}

typedef struct finish_plan {
    const ef_softmax_problem *problem;
    ef_summary *summaries;
    int64_t segments;
    ef_grid grid;
} finish_plan;

static ef_summary *summaries_of(const finish_plan *plan, const ef_region *region) {
    return plan->summaries +
           (region->batch * plan->problem->extents.rows + region->row) * plan->segments;
}

/* Leaves each row's conclusion in its first summary. */
static void conclude_work(const void *context, ef_worker *worker) {
    const finish_plan *plan = context;
    ef_findings found;
    while (ef_next_item(worker)) {
        const ef_row_tile band = {.region = ef_region_of(&plan->grid, worker->item)};
        const int64_t rows = band.region.rows, stride = plan->segments;
        ef_summary *summaries = summaries_of(plan, &band.region);
        for (int64_t i = 0; i < rows; i++) {
            const ef_summary all = ef_merge_summaries(summaries + i * stride, plan->segments, NULL);
            found.maxima.of[i] = all.maximum;
            found.sums.of[i] = all.sum;
        }
        conclude(plan->problem, &band, true, &found);
        for (int64_t i = 0; i < rows; i++)
            summaries[i * stride] =
                (ef_summary){.maximum = found.maxima.of[i], .sum = found.sums.of[i]};
    }
}

static void rewrite_work(const void *context, ef_worker *worker) {
    const finish_plan *plan = context;
    ef_findings found;
    while (ef_next_item(worker)) {
        const int64_t next = ef_min(worker->item + 1, worker->end - 1);
        const ef_row_tile tile = {ef_region_of(&plan->grid, worker->item),
                                  ef_region_of(&plan->grid, next), false, NULL};
        const ef_summary *conclusions = summaries_of(plan, &tile.region);
        for (int64_t i = 0; i < tile.region.rows; i++) {
            found.maxima.of[i] = conclusions[i * plan->segments].maximum;
            found.sums.of[i] = conclusions[i * plan->segments].sum;
        }
        rewrite(plan->problem, &tile, &found, worker->scratch);
    }
}

void ef_finish_summaries(ef_call *call, const ef_softmax_problem *problem, ef_summary *summaries,
                         int64_t segments) {
    enum { BAND = 32, CYCLES_PER_SUMMARY = 8, TILE_FLOATS = 2048 };
    const ef_extents extents = problem->extents;
    finish_plan plan = {problem, summaries, segments, ef_make_grid(extents, BAND, extents.columns)};
    ef_run_items(call, extents.batch * extents.rows * segments * CYCLES_PER_SUMMARY,
                 ef_count_regions(&plan.grid), conclude_work, &plan);
    if (!ef_present(problem->y)) return;
    const int64_t columns = ef_min(ef_padded(extents.columns), TILE_FLOATS);
    plan.grid = ef_make_grid(extents, ef_min(BAND, TILE_FLOATS / columns), columns);
    ef_run_items(call, ef_count_elements(extents), ef_count_regions(&plan.grid), rewrite_work,
                 &plan);
}
