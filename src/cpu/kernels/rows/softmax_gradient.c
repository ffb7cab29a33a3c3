/* The gradient of softmax, log-softmax and log-sum-exp; backend/softmax.h has the formulas. With a
 * given lse they are the same, except that the row's sum is an output instead of a term. */
#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/lookahead.h"
#include "cpu/kernels/rows/rows.h"
#include "cpu/kernels/rows/scoring.h"

enum { RUN = 16 }; /* terms that a lane sums before they join its total */

/* In place, or in the two buffers. */
typedef struct operands {
    ef_floats p, dy;
    int64_t rows, columns;
    ef_stream fetched[3]; /* the last only while dz is written */
    bool bypasses_cache;  /* of dx */
} operands;

static ef_floats view_probabilities(const ef_softmax_gradient *problem, const ef_region *region,
                                    ef_floats spare) {
    if (problem->log && problem->lse_is_given) return ef_view_block(&(ef_matrix){0}, region, spare);
    if (!problem->log && !ef_present(problem->lse))
        return ef_view_block(&problem->source, region, spare);
    const ef_epilogue epilogue = ef_subtracting_lse(problem->lse, problem->lse_remainder, false);
    if (ef_present(problem->lse))
        ef_read_logits(&problem->source, &problem->scoring, region, spare);
    else
        ef_read_block(&problem->source, region, spare);
    ef_apply_ops(&epilogue, region, spare);
    return spare;
}

static bool writes_directly(const ef_softmax_gradient *problem) {
    return ef_is_block(&problem->dx) && !ef_present(problem->scoring.mask) && !problem->add;
}

/* A dx that no cache could hold is not read before it is written, which saves a quarter of the
 * traffic. That takes whole cache lines, and is no gain in place. */
static bool bypasses_cache(const ef_softmax_gradient *problem, const ef_region *region) {
    enum { LEAST_ELEMENTS = 8 << 20, LINE = EF_CACHE_LINE / sizeof(ef_real) };
    const ef_matrix *dx = &problem->dx;
    return ef_count_elements(problem->extents) >= LEAST_ELEMENTS && writes_directly(problem) &&
           dx->data != problem->source.data && dx->data != problem->dy.data &&
           (uintptr_t)ef_corner(dx, region) % EF_CACHE_LINE == 0 && region->columns % LINE == 0 &&
           dx->row_stride % LINE == 0;
}

static operands view_operands(const ef_softmax_gradient *problem, const ef_region *region,
                              bool needs_p, ef_buffer *buffers) {
    const ef_floats first = ef_block_in(buffers, region->columns);
    const ef_floats second = ef_block_in(buffers + 1, region->columns);
    /* dz may take the second buffer, so even a broadcast dy has all its rows there. */
    if (!ef_is_block(&problem->dy)) ef_read_block(&problem->dy, region, second);
    return (operands){.p = needs_p ? view_probabilities(problem, region, first) : first,
                      .dy = ef_block_or(&problem->dy, region, second),
                      .rows = region->rows,
                      .columns = region->columns,
                      .bypasses_cache = bypasses_cache(problem, region)};
}

/* The `count` terms of vector k from row i and column j on. */
EF_INLINE ef_vector term_at(bool log, const operands *in, int64_t i, int64_t j, int64_t k,
                            int64_t count) {
    j += k * EF_LANES;
    ef_prefetch_pair(in->fetched, i, j, k);
    const ef_vector dy = ef_load_up_to(ef_row_of(in->dy, i) + j, count);
    return log ? dy : dy * ef_load_up_to(ef_row_of(in->p, i) + j, count);
}

/* Lane by lane. */
EF_INLINE ef_vector sums_along(bool log, const operands *in, int64_t i) {
    ef_vector total = ef_zero();
    int64_t j = 0;
    while (j + EF_LANES <= in->columns) {
        ef_vector run = ef_zero();
        const int64_t end = ef_min(j + (int64_t)RUN * EF_LANES, in->columns);
        for (; j + EF_LANES <= end; j += EF_LANES) run += term_at(log, in, i, j, 0, EF_LANES);
        total += run;
    }
    return j < in->columns ? total + term_at(log, in, i, j, 0, in->columns % EF_LANES) : total;
}

EF_INLINE void sum_along(bool log, operands in, ef_real *sums) {
    if (in.columns > EF_SHORT_ROW) {
        for (int64_t i = 0; i < in.rows; i++) sums[i] = ef_lane_sum(sums_along(log, &in, i));
        return;
    }
    ef_vector square[EF_LANES];
    for (int64_t first = 0; first < in.rows; first += EF_LANES) {
        const int64_t count = ef_min(EF_LANES, in.rows - first);
        for (int64_t i = 0; i < count; i++) square[i] = sums_along(log, &in, first + i);
        ef_reduce_each(false, square, count, sums + first);
    }
}

/* Of `vectors` vectors from column j on, each of `count` elements. */
EF_INLINE void sum_columns(bool log, int vectors, int64_t count, const operands *in, int64_t j,
                           ef_real *sums) {
    ef_vector totals[EF_BUNDLE], runs[EF_BUNDLE];
    EF_UNROLL for (int k = 0; k < vectors; k++) totals[k] = ef_zero();
    for (int64_t i = 0; i < in->rows;) {
        EF_UNROLL for (int k = 0; k < vectors; k++) runs[k] = ef_zero();
        for (const int64_t end = ef_min(i + RUN, in->rows); i < end; i++) {
            EF_UNROLL for (int64_t k = 0; k < vectors; k++) {
                runs[k] += term_at(log, in, i, j, k, count);
            }
        }
        EF_UNROLL for (int k = 0; k < vectors; k++) totals[k] += runs[k];
    }
    EF_UNROLL for (int64_t k = 0; k < vectors; k++) {
        ef_store(sums + j + k * EF_LANES, totals[k]);
    }
}

EF_INLINE void sum_across(bool log, operands in, ef_real *sums) {
    int64_t j = 0;
    for (; j + EF_BUNDLE_FLOATS <= in.columns; j += EF_BUNDLE_FLOATS)
        sum_columns(log, EF_BUNDLE, EF_LANES, &in, j, sums);
    for (; j < in.columns; j += EF_LANES) sum_columns(log, 1, in.columns - j, &in, j, sums);
}

/* Each row's sum of p * dy, or of dy with `log`. */
static void sum_rows(bool log, bool across, const operands *in, ef_per_row *found) {
    if (across && log)
        sum_across(true, *in, found->of);
    else if (across)
        sum_across(false, *in, found->of);
    else if (log)
        sum_along(true, *in, found->of);
    else
        sum_along(false, *in, found->of);
}

static void report_dlse(const ef_softmax_gradient *problem, const ef_row_tile *tile,
                        const ef_real *sums) {
    ef_per_row dlse;
    ef_read_per_row(tile, problem->add_dlse ? problem->dlse : (ef_matrix){0}, &dlse);
    for (int64_t i = 0; i < ef_rows_in(tile); i++) dlse.of[i] -= sums[i];
    ef_write_per_row(tile, problem->dlse, &dlse);
}

/* Turns each sum into the row's shift in p * (dy - shift) or dy - p * shift. */
static void conclude(const void *context, const ef_row_tile *tile, bool reports,
                     ef_per_row *found) {
    const ef_softmax_gradient *problem = context;
    const int64_t rows = ef_rows_in(tile);
    ef_real *sums = found->of;
    ef_per_row numbers;
    for (int64_t i = rows; i < ef_padded(rows); i++) sums[i] = 0;
    if (problem->lse_is_given) {
        if (reports && ef_present(problem->dlse)) report_dlse(problem, tile, sums);
        for (int64_t i = 0; i < rows; i++) sums[i] = 0;
        return;
    }
    if (ef_present(problem->dlse)) {
        ef_read_per_row(tile, problem->dlse, &numbers);
        for (int64_t i = 0; i < rows; i++) sums[i] -= numbers.of[i];
    }
    if (ef_present(problem->lse)) {
        ef_read_per_row(tile, problem->lse, &numbers);
        for (int64_t i = 0; i < rows; i++) sums[i] = numbers.of[i] == INFINITY ? NAN : sums[i];
    }
}

EF_INLINE void write_dz(bool log, bool across, operands in, const ef_per_row *restrict shifts,
                        ef_real scale, ef_floats dz) {
    for (int64_t i = 0; i < in.rows; i++)
        for (int64_t j = 0; j < in.columns; j += EF_LANES) {
            ef_prefetch_at(in.fetched[0], i, j);
            ef_prefetch_at(in.fetched[1], i, j);
            ef_prefetch_at(in.fetched[2], i, j);
            const int64_t count = in.columns - j;
            const ef_vector p = ef_load_up_to(ef_row_of(in.p, i) + j, count);
            const ef_vector dy = ef_load_up_to(ef_row_of(in.dy, i) + j, count);
            const ef_vector shift = ef_numbers_at(across, shifts, i, j);
            const ef_vector result = (log ? ef_fma(p, -shift, dy) : p * (dy - shift)) * scale;
            if (in.bypasses_cache)
                ef_store_uncached(ef_row_of(dz, i) + j, result);
            else
                ef_store_up_to(ef_row_of(dz, i) + j, count, result);
        }
}

static void write_dx(const ef_softmax_gradient *problem, const ef_row_tile *tile, operands *in,
                     const ef_per_row *found, ef_buffer *buffers) {
    const ef_region *region = &tile->region;
    const bool direct = writes_directly(problem);
    const ef_floats spare = ef_block_in(buffers + 1, region->columns);
    const ef_floats dz = direct ? ef_block_or(&problem->dx, region, spare) : spare;
    in->fetched[0] = ef_stream_for(tile, 0, &problem->source, &tile->next);
    in->fetched[1] = ef_stream_for(tile, 1, &problem->dy, &tile->next);
    if (tile->across)
        write_dz(problem->log, true, *in, found, (ef_real)problem->dx_scale, dz);
    else
        write_dz(problem->log, false, *in, found, (ef_real)problem->dx_scale, dz);
    if (in->bypasses_cache) ef_drain();
    if (direct) return;
    if (ef_present(problem->scoring.mask)) ef_mask_block(&problem->scoring.mask, region, 0, dz);
    ef_deposit_block(&problem->dx, problem->add, region, dz);
}

static void whole(const void *context, const ef_row_tile *band, ef_buffer *buffers) {
    const ef_softmax_gradient *problem = context;
    operands in = view_operands(problem, &band->region, true, buffers);
    ef_per_row found;
    in.fetched[0] = in.fetched[1] = in.fetched[2] = ef_idle_stream(&found);
    if (!in.bypasses_cache) in.fetched[0] = ef_stream_for(band, 2, &problem->dx, &band->region);
    sum_rows(problem->log, band->across, &in, &found);
    conclude(problem, band, true, &found);
    if (ef_present(problem->dx)) write_dx(problem, band, &in, &found, buffers);
}

/* The engine's totals are a double for each row. */
static void summarize(const void *context, const ef_row_tile *segment, ef_buffer *buffers,
                      void *totals) {
    const ef_softmax_gradient *problem = context;
    ef_per_row sums;
    operands in = view_operands(problem, &segment->region, !problem->log, buffers);
    in.fetched[0] =
        problem->log ? ef_idle_stream(&sums) : ef_stream_of(&problem->source, &segment->next);
    in.fetched[1] = ef_stream_of(&problem->dy, &segment->next);
    sum_rows(problem->log, segment->across, &in, &sums);
    for (int64_t i = 0; i < ef_rows_in(segment); i++) ((double *)totals)[i] = sums.of[i];
}

static void combine(const void *problem, void *totals, const void *more, int64_t rows) {
    (void)problem;
    for (int64_t i = 0; i < rows; i++) ((double *)totals)[i] += ((const double *)more)[i];
}

static void conclude_totals(const void *problem, const ef_row_tile *tile, bool reports,
                            const void *totals, void *found) {
    ef_per_row *sums = found;
    for (int64_t i = 0; i < ef_rows_in(tile); i++)
        sums->of[i] = (ef_real)((const double *)totals)[i];
    conclude(problem, tile, reports, sums);
}

static void rewrite(const void *context, const ef_row_tile *segment, const void *found,
                    ef_buffer *buffers) {
    const ef_softmax_gradient *problem = context;
    operands in = view_operands(problem, &segment->region, true, buffers);
    /* A dx that is deposited afterwards has no arithmetic of its own to hide behind. */
    in.fetched[2] = writes_directly(problem) ? ef_idle_stream(found)
                                             : ef_stream_of(&problem->dx, &segment->region);
    write_dx(problem, segment, &in, found, buffers);
}

void ef_cpu_softmax_gradient(ef_call *call, const ef_softmax_gradient *problem) {
    static const ef_row_operation operation = {
        whole, sizeof(double[EF_BAND_ROWS]), summarize, combine, conclude_totals, rewrite};
    _Static_assert(sizeof *problem <= EF_ROW_PROBLEM_BYTES, "the engine may copy it");
    ef_softmax_gradient oriented = *problem;
    oriented.lse.column_stride = oriented.lse_remainder.column_stride = 0;
    const int dlse_use = !problem->lse_is_given ? EF_READ
                         : problem->add_dlse    ? EF_READ | EF_WRITTEN
                                                : EF_WRITTEN;
    ef_row_job job = {.operation = &operation,
                      .problem = &oriented,
                      .problem_bytes = sizeof oriented,
                      .operands = {{&oriented.source, EF_READ},
                                   {&oriented.dy, EF_READ},
                                   {&oriented.dx, problem->add ? EF_READ | EF_WRITTEN : EF_WRITTEN},
                                   {&oriented.scoring.bias, EF_READ},
                                   {&oriented.scoring.mask, EF_READ},
                                   {&oriented.lse, EF_PER_ROW | EF_READ},
                                   {&oriented.lse_remainder, EF_PER_ROW | EF_READ},
                                   {&oriented.dlse, EF_PER_ROW | dlse_use}},
                      .rewrites = ef_present(problem->dx)};
    ef_orient_rows(&job, problem->extents);
    if (job.gathering) oriented.extents.batch = 1; /* its dx is in the scratch, and stays cached */
    ef_name_kernel(call, job.across ? "softmax_gradient_across_" EF_ISA_NAME
                                    : "softmax_gradient_along_" EF_ISA_NAME);
    ef_run_rows(call, &job);
}
