/* The gradient of softmax, log-softmax and log-sum-exp; backend/softmax.h has the formulas. With a
 * given lse they are the same, except that the row's sum is an output instead of a term. */
#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/rows/formula.h"
#include "cpu/kernels/rows/scoring.h"

typedef struct operands {
    ef_lines p, dy;       /* in place, or in the two buffers */
    ef_dtype dtype;       /* of both */
    ef_stream fetched[3]; /* the last only while dz is written */
    bool bypasses_cache;  /* of dx */
    bool log;
    const ef_per_row *shifts;
    ef_real scale;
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
    return problem->dx.column_stride == 1 && !ef_present(problem->scoring.mask) && !problem->add;
}

static bool bypasses_cache(const ef_softmax_gradient *problem, const ef_region *region) {
    const ef_matrix *dx = &problem->dx;
    return ef_outgrows_caches(dx, ef_count_elements(problem->extents), region) &&
           writes_directly(problem) && dx->data != problem->source.data &&
           dx->data != problem->dy.data;
}

/* Whether y and dy are widened as they are used. That spares a trip through the buffers, which
 * costs more than all the arithmetic. */
static bool stays_narrow(const ef_softmax_gradient *problem) {
    const ef_matrix *y = &problem->source, *dy = &problem->dy;
    return y->dtype != EF_REAL_DTYPE && !problem->log && !ef_present(problem->lse) &&
           dy->dtype == y->dtype && problem->dx.dtype == y->dtype && y->column_stride == 1 &&
           dy->column_stride == 1 && writes_directly(problem);
}

static operands view_operands(const ef_softmax_gradient *problem, const ef_region *region,
                              bool needs_p, ef_buffer *buffers) {
    if (stays_narrow(problem))
        return (operands){ef_lines_of_matrix(&problem->source, region),
                          ef_lines_of_matrix(&problem->dy, region), .dtype = problem->dy.dtype};
    const ef_floats first = ef_block_in(buffers, region->columns);
    const ef_floats second = ef_block_in(buffers + 1, region->columns);
    /* dz may take the second buffer, so even a broadcast dy has all its rows there. */
    if (!ef_is_block(&problem->dy)) ef_read_block(&problem->dy, region, second);
    const ef_floats p = needs_p ? view_probabilities(problem, region, first) : first;
    return (operands){ef_lines_of_floats(p),
                      ef_lines_of_floats(ef_block_or(&problem->dy, region, second)), EF_REAL_DTYPE,
                      .bypasses_cache = bypasses_cache(problem, region)};
}

EF_INLINE ef_vector read_at(ef_lines lines, ef_dtype dtype, ef_spot at) {
    return ef_read(ef_address(lines, dtype, at.i, at.j), dtype, at.count);
}

EF_INLINE ef_vector dy_at(const void *untyped, ef_spot at) {
    const operands *in = untyped;
    ef_fetch(in->fetched[0], at);
    ef_fetch(in->fetched[1], at);
    return read_at(in->dy, in->dtype, at);
}

EF_INLINE ef_vector weighted_dy_at(const void *untyped, ef_spot at) {
    const operands *in = untyped;
    return dy_at(in, at) * read_at(in->p, in->dtype, at);
}

EF_INLINE void sum_terms(ef_dtype dtype, ef_formula *term, const ef_row_tile *tile, operands in,
                         ef_per_row *sums) {
    in.dtype = dtype;
    ef_reduce_tile(tile, (ef_reducer){.term = term, &in}, sums);
}

static void sum_rows(bool log, const ef_row_tile *tile, const operands *in, ef_per_row *sums) {
    if (log)
        sum_terms(EF_REAL_DTYPE, dy_at, tile, *in, sums);
    else
        EF_WITH_DTYPE(sum_terms, in->dtype, weighted_dy_at, tile, *in, sums);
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

EF_INLINE ef_vector dz_at(const void *untyped, ef_spot at) {
    const operands *in = untyped;
    EF_UNROLL for (int k = 0; k < 3; k++) ef_fetch(in->fetched[k], at);
    const ef_vector p = read_at(in->p, in->dtype, at), dy = read_at(in->dy, in->dtype, at);
    const ef_vector shift = ef_row_numbers(in->shifts, at);
    return (in->log ? ef_fma(p, -shift, dy) : p * (dy - shift)) * in->scale;
}

/* Narrow operands have dz's dtype. */
EF_INLINE void store_dz(ef_dtype dtype, const ef_row_tile *tile, operands in, ef_target dz) {
    in.dtype = dtype;
    if (dtype == EF_REAL_DTYPE)
        ef_stream_tile(tile, dz_at, &in, dz, in.bypasses_cache);
    else
        ef_store_tile(tile, dz_at, &in, (ef_target){dz.lines, dtype});
}

static void write_dx(const ef_softmax_gradient *problem, const ef_row_tile *tile,
                     const operands *given, const ef_per_row *restrict found, ef_buffer *buffers) {
    const ef_region *region = &tile->region;
    const bool direct = writes_directly(problem);
    const ef_floats spare = ef_block_in(buffers + 1, region->columns);
    const ef_target dz = direct ? ef_matrix_target(&problem->dx, region) : ef_block_target(spare);
    const operands in = {given->p,
                         given->dy,
                         given->dtype,
                         {ef_stream_for(tile, 0, &problem->source, &tile->next),
                          ef_stream_for(tile, 1, &problem->dy, &tile->next), given->fetched[2]},
                         given->bypasses_cache,
                         problem->log,
                         found,
                         (ef_real)problem->dx_scale};
    EF_WITH_DTYPE(store_dz, in.dtype, tile, in, dz);
    if (direct) return;
    if (ef_present(problem->scoring.mask)) ef_mask_block(&problem->scoring.mask, region, 0, spare);
    ef_deposit_block(&problem->dx, problem->add, region, spare);
}

static void whole(const void *context, const ef_row_tile *band, ef_buffer *buffers) {
    const ef_softmax_gradient *problem = context;
    operands in = view_operands(problem, &band->region, true, buffers);
    ef_per_row found;
    in.fetched[0] = in.fetched[1] = in.fetched[2] = ef_idle_stream(&found);
    if (!in.bypasses_cache) in.fetched[0] = ef_stream_for(band, 2, &problem->dx, &band->region);
    sum_rows(problem->log, band, &in, &found);
    conclude(problem, band, true, &found);
    if (ef_present(problem->dx)) write_dx(problem, band, &in, &found, buffers);
}

/* The engine's totals are a double for each row. */
static void summarize(const void *context, const ef_row_tile *segment, ef_buffer *buffers,
                      const void *earlier, void *totals) {
    (void)earlier;
    const ef_softmax_gradient *problem = context;
    ef_per_row sums;
    operands in = view_operands(problem, &segment->region, !problem->log, buffers);
    in.fetched[0] =
        problem->log ? ef_idle_stream(&sums) : ef_stream_of(&problem->source, &segment->next);
    in.fetched[1] = ef_stream_of(&problem->dy, &segment->next);
    sum_rows(problem->log, segment, &in, &sums);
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
    /* A dx that is narrowed or deposited has no arithmetic of its own to hide behind. */
    in.fetched[2] = writes_directly(problem) && ef_is_block(&problem->dx)
                        ? ef_idle_stream(found)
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
